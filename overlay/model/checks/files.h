#pragma once

#include <string>
#include <vector>

#include "overlay/model/checkpoint.h"

namespace graftfs {

// A warning for each file that a loader needs and that is only a Git LFS pointer.
std::vector<std::string> find_lfs_pointers(const Checkpoint& checkpoint);

}  // namespace graftfs
