#pragma once

// Runs many pieces of work for a command, which waits for them.

#include "fs/batch/shared_reads.h"
#include "fs/cache/cached_shard.h"
#include "fs/engine/copy_writer.h"
#include "fs/engine/engine.h"

namespace graftfs {

// Schedules work 0 to `count` - 1 in order, with at most `window` under way, and gives each result
// to `take`, which may throw. After that nothing more starts, and the error of the lowest index is
// thrown.
//
// `take` is called for one result at a time, from any thread. If another thread is already in
// `take`, a thread hands its result to that one and goes back to computing. Otherwise both would
// spin on the lock of the inode that they write.
void run_batch(Engine& engine, size_t count, size_t window,
               const std::function<WorkPtr(size_t index)>& work_of,
               const std::function<void(size_t index, const WorkResult& result)>& take);

// A share of the work of a command that reads tensors to measure them.
struct StreamWork {
  std::string_view tensor;  // For errors.
  uint64_t bytes, memory;
  std::function<void(Needs&)> collect;  // Adds what `run` will read.
  std::function<void()> run;
};

// Runs the work under a progress bar, as much at once as fits in memory.
void run_stream_work(const std::string& label, const std::vector<StreamWork>& work, Engine& engine);

// Runs the wanted chunks of some files as one batch, in which they share their reads. An error
// names the file and the tensor.
void run_chunks(Engine& engine, const std::vector<std::shared_ptr<CachedShard>>& shards,
                const std::function<bool(FileChunk)>& is_wanted,
                const std::function<void(FileChunk, const Pieces& pieces)>& take);

// Writes each file to its place in `outs`. Chunks come from the cache if it has them.
void write_whole(Engine& engine, std::span<const ViewFilePtr> files, std::span<const File> outs,
                 const Advance& advance);

// Finishes a copy file in the cache, at its full size. The caller is the entry's writer.
void copy_into_cache(Engine& engine, CacheEntry& entry, const ViewFilePtr& file,
                     const Advance& advance);

}  // namespace graftfs
