#pragma once

#include "overlay/source/source_file.h"
#include "overlay/source/stash.h"

namespace graftfs {

struct LocalFileOptions {
  // Holds the file open, so that it serves on if it is deleted or replaced by a rename, and gives
  // it an identity that is fit for the cache. Otherwise each read opens it anew.
  bool holds_open = false;
  std::shared_ptr<Stash> stash = nullptr;  // For the hash of a file that has no other identity.
};

// A regular file. Once it has been rewritten in place, every read throws.
SourceFilePtr open_local_file(const Path& path, std::string name, std::string label,
                              const LocalFileOptions& options = {});

}  // namespace graftfs
