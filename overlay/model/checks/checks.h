#pragma once

// What would load and yet be wrong. Warnings fail --strict, so each check keeps quiet unless the
// names and the config follow a convention that it knows.

#include <string>
#include <vector>
#include "overlay/model/layout/model_layout.h"

namespace graftfs {

// One warning for each.
std::vector<std::string> find_mismatches(const Checkpoint& checkpoint,
                                         const Architecture& architecture);

// What may be wrong, though only tensor data could tell. These are not warnings.
std::vector<std::string> possible_mismatches(const Checkpoint& checkpoint,
                                             const Architecture& architecture);

// Whether the name lies outside the language model: in a vision or audio tower, or an MTP head.
bool is_beside_language_model(std::string_view name);

// Gaps in the numbers, counts that disagree with the config, and MTP layers that are only declared.
std::vector<std::string> numbering_mismatches(const Tensors& tensors,
                                              const Architecture& architecture);

// One message for each kind, which names the loader. With `for`, only that loader's.
std::vector<std::string> find_misreads(const Checkpoint& model, const Architecture& architecture);

}  // namespace graftfs
