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

}  // namespace graftfs
