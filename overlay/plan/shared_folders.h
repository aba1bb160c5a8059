#pragma once

#include "overlay/plan/plan.h"

namespace graftfs {

// Whether they have the same bytes. Only small files are read.
bool is_same_file(const ViewFile& one, const ViewFile& other);

// Gives the views of a folder one object for each file that several of them have. Throws if two
// other files claim one path, or if a loader would confuse the models in a folder.
void join_folders(std::vector<View>& views);

}  // namespace graftfs
