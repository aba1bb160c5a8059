#pragma once

// Makes thin folders: a view's files without its weights, and a record of how to get those.

#include "fs/target/open_target.h"

namespace graftfs {

// The files that the views' thin folders stand for, with the weights. Copies of the weights in
// other formats and a trainer's state are not among them.
std::vector<ViewFilePtr> files_behind_thin(const Plan& plan);

// Returns a plan whose views have the files of their thin folders. If it `hashes_sources`, the
// folders outlast a touch or a copy of their sources. Otherwise no weights are read.
Plan thin_plan(const OpenTarget& target, bool hashes_sources, unsigned threads = 1);

// Writes the thin folder of the target into `folder`, which must be new or empty. It is quick,
// hashes no weights, prints nothing and leaves the process as it is.
void write_thin_folder(OpenTarget& target, const Path& folder);

}  // namespace graftfs
