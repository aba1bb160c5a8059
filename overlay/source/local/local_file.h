#pragma once

#include "overlay/source/cache_store.h"
#include "overlay/source/journal.h"

namespace graftfs {

struct LocalFileOptions {
  // Holds the file open, so that it serves on if it is deleted or replaced by a rename, and gives
  // it an identity that is fit for the cache. Otherwise each read opens it anew.
  bool holds_open = false;
  // Remembers the hash of a file that has no other identity.
  std::shared_ptr<CacheStore> cache = nullptr;
  std::shared_ptr<Journal> journal = std::make_shared<Journal>();
};

// A regular file. Once it has been rewritten in place, every read throws.
SourceFilePtr open_local_file(const Path& path, std::string name, std::string label,
                              const LocalFileOptions& options = {});

}  // namespace graftfs
