#pragma once

#include "fs/engine/engine.h"
#include "fs/engine/read_stats.h"

namespace graftfs {

// Reads the extents of a mounted file that only move bytes of its sources. Thread-safe.
class CopyReader {
 public:
  // The kernel copies spliced pages only after our check, so nobody may write them until then.
  struct Spliced {
    const File& pipe;
    std::shared_ptr<const void> lease;
  };

  CopyReader(Engine& engine, ViewFilePtr file) : engine_(engine), file_(std::move(file)) {}

  // Runs `read`, which reads the range, on a thread that may wait for its disks, after any
  // download.
  void run(ByteRange range, Moment arrival, const Workers::Task& read, const IoQueue::Then& then);
  // Puts the range into this thread's pipe and checks its source, if it is large and one run of a
  // source. Call it from `read`.
  std::optional<Spliced> splice(ByteRange range) const;

  // Pages in the range, and returns how much of it lies past the end of the file.
  uint64_t prefetch(ByteRange range);
  // A loader has opened the file, and may read all of it again.
  void restart();

 private:
  Engine& engine_;
  const ViewFilePtr file_;

  std::mutex mutex_;              // Only for `prefetched_`. Taken before the engine's.
  std::vector<bool> prefetched_;  // By block. restart() clears it.
};

// Reads the computed extents of a mounted file. Scheduler has the states that each chunk goes
// through; this adds the memory cache, prefetch and writing behind. Thread-safe, and no call waits.
class ComputedReader : public std::enable_shared_from_this<ComputedReader> {
 public:
  ComputedReader(Engine& engine, std::shared_ptr<CachedShard> shard,
                 std::shared_ptr<ReadStats> stats)
      : engine_(engine), shard_(std::move(shard)), stats_(std::move(stats)) {}

  // `then` gets the piece, or null and an error. It will serve `bytes` of it.
  void read(const ChunkMap::Place& place, uint64_t bytes, Moment arrival,
            std::function<void(const Piece& piece, const std::string& error)> then);
  // Schedules about `range.length` bytes of chunks from `range.offset` on. Returns how much of that
  // length is left over at the end of the file.
  uint64_t prefetch(ByteRange range);
  // Puts a chunk into the cache as spare work. `then` is called once it has failed or been written.
  void compute_ahead(size_t index, const IoQueue::Then& then);
  // A loader has opened the file, and may read all of it again.
  void restart();

 private:
  class Chunk;

  PieceMemory::Key piece_key(size_t index, size_t slot) const;
  void schedule(size_t index, Urgency urgency, Moment arrival, Scheduler::Then then);
  // Returns true the first time that a chunk is marked after restart().
  bool mark_wanted(size_t index);
  void write_behind(size_t index, const Pieces& pieces, const Workers::Task& done);
  void write_again(size_t index, const Workers::Task& done);

  Engine& engine_;
  const std::shared_ptr<CachedShard> shard_;
  const std::shared_ptr<ReadStats> stats_;
  const uint64_t number_ = engine_.next_file_number++;

  std::mutex mutex_;  // Only for `wanted_`.
  std::vector<bool> wanted_;
};

}  // namespace graftfs
