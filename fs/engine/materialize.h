#pragma once

// Making all the bytes of a file at once, in parallel, for export and for the cache.

#include <functional>

#include "fs/cache/cached_shard.h"
#include "fs/engine/engine.h"

namespace graftfs {

// Told of the bytes done, from any thread. It may throw, to stop the work.
using Advance = std::function<void(uint64_t bytes)>;

// Writes the whole file to `out`. The kernel copies or clones the ranges of sources, and chunks
// come from the cache if it has them.
void write_whole(Engine& engine, const ViewFilePtr& file, const File& out, const Advance& advance);

// Finishes a copy file in the cache by sharing its sources' blocks, as XFS and btrfs can. Does
// nothing unless nearly all of it can be shared.
void clone_into_cache(Cache& cache, CachedShard& shard, std::string_view label);

// Finishes a copy file in the cache, at its full size. The caller is the entry's writer.
void copy_into_cache(Engine& engine, CacheEntry& entry, const ViewFilePtr& file,
                     const Advance& advance);

}  // namespace graftfs
