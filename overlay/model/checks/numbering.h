#pragma once

// The warnings about numbered layers and experts, for mismatches.cpp.

#include <string>
#include <vector>

#include "overlay/model/layout/model_layout.h"

namespace graftfs {

// Whether the name lies outside the language model: in a vision or audio tower, or an MTP head.
bool is_beside_language_model(std::string_view name);

// Gaps in the numbers, counts that disagree with the config, and MTP layers that are only declared.
std::vector<std::string> numbering_mismatches(const Tensors& tensors,
                                              const Architecture& architecture);

}  // namespace graftfs
