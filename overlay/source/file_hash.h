#pragma once

#include <vector>

#include "base/progress.h"
#include "overlay/source/cache_store.h"
#include "overlay/source/source_file.h"

namespace graftfs {

// The SHA-256 of a file's content. The file is read only if neither it nor `cache`, which may be
// null, knows the hash.
Digest file_sha256(const SourceFile& file, CacheStore* cache);

// Hashes many files in parallel, under one progress bar. The results are in the files' order.
std::vector<Digest> file_sha256s(const std::vector<const SourceFile*>& files, CacheStore* cache,
                                 unsigned threads);

// Reads the whole file, whatever is remembered.
Digest hash_content(const SourceFile& file, Progress& progress);

// Wraps the cache so that every file is hashed again, since bit rot leaves a file's identity alone.
std::shared_ptr<CacheStore> without_remembered_hashes(std::shared_ptr<CacheStore> cache);

}  // namespace graftfs
