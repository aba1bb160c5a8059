#pragma once

// Writes the extents of a file that only move bytes. The kernel copies or clones them where it can.

#include "fs/cache/cache.h"
#include "fs/cache/cached_shard.h"

namespace graftfs {

// Reports the bytes done, from any thread. It may throw, to stop the work.
using Advance = std::function<void(uint64_t bytes)>;

// Gives `out` the file's size, and writes every extent that is not computed.
void write_copies(const ViewFile& file, const File& out, unsigned threads, const Advance& advance);

// Leaves the final sync little to wait for. O_DIRECT is no faster.
void start_writeback(const File& out, uint64_t offset, uint64_t length);

// Publishes what `fill` writes as the entry's finished file. The caller is the entry's writer.
void finish_in_cache(CacheEntry& entry, uint64_t size,
                     const std::function<void(const File&)>& fill);

// Finishes a copy file in the cache by sharing its sources' blocks, as XFS and btrfs can. Does
// nothing unless nearly all of it can be shared.
void clone_into_cache(Cache& cache, CachedShard& shard, std::string_view label);

}  // namespace graftfs
