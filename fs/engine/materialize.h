#pragma once

// Making all the bytes of a file at once, in parallel, for export and for the cache.

#include <functional>

#include "fs/cache/cached_shard.h"

namespace graftfs {

// Told of the bytes done, from any thread. It may throw, to stop the work.
using Advance = std::function<void(uint64_t bytes)>;

// Computes the chunks that `shard` lacks and hands them to `take` one at a time, from any thread.
void compute_missing(CachedShard& shard, unsigned threads,
                     const std::function<void(size_t index, const std::vector<Piece>&)>& take);

// Writes the whole file to `out`, letting the kernel copy or clone the ranges of sources.
void write_whole(const ViewFilePtr& file, const File& out, unsigned threads,
                 const Advance& advance);

// Finishes a copy file in the cache by sharing its sources' blocks, as XFS and btrfs can. Does
// nothing unless nearly all of it can be shared.
void clone_into_cache(Cache& cache, CachedShard& shard, std::string_view label);

// Finishes a copy file in the cache, at its full size. The caller is the entry's writer.
void copy_into_cache(CacheEntry& entry, const ViewFilePtr& file, unsigned threads,
                     const Advance& advance);

}  // namespace graftfs
