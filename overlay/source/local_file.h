#pragma once

#include "overlay/source/source_file.h"

namespace graftfs {

// Holds a regular file open. If it is later rewritten in place, every read throws; if it is
// deleted or replaced by a rename, it serves on.
SourceFilePtr open_local_file(const Path& path, std::string name, std::string label);

}  // namespace graftfs
