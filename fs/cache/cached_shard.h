#pragma once

#include <atomic>
#include <chrono>
#include <mutex>

#include "fs/cache/cache.h"
#include "fs/cache/finished_shard.h"

namespace graftfs {

class PartialShard;

// What the cache holds of one composed file: nothing, some chunks, or all of it. No call throws
// for a fault of the cache, which only makes it hold less. Thread-safe. Only the const methods
// never wait for the disk.
class CachedShard {
 public:
  // This process's part in the entry. It may read in every state.
  //
  //   from        to          when
  //   Reading     Writing     claim() gets the writer's lock and room, unless the file is finished
  //   Writing     Publishing  publish_or_release() finds every chunk stored and no write under way
  //   Writing     Reading     it finds the writer idle; or a write fails, and no claim succeeds
  //                           for the next ten seconds
  //   Publishing  Reading     the file is finished, or its damaged chunks are forgotten
  //
  // The process holds the writer's lock unless it is Reading. Writes start only while Writing.
  enum class State : uint8_t { Reading, Writing, Publishing };

  // With a null cache it holds nothing.
  CachedShard(Cache* cache, const ViewFilePtr& file, std::string_view label);
  // This form only reads, and creates no entry. It takes no piece without a checksum, since an
  // export would make damage permanent.
  CachedShard(Cache& cache, const ViewFilePtr& file);

  State state() const;
  const ChunkMap& chunks() const { return *chunks_; }
  const Digest& key() const { return key_; }
  CacheEntry* entry() const { return entry_.get(); }
  // False if the key was only borrowed, to read a finished file beside an unchecked download.
  bool may_add();

  // Looks again at the disk, where another process may have finished or removed the file.
  std::shared_ptr<const FinishedShard> find_finished();
  // The result of the last find_finished().
  std::shared_ptr<const FinishedShard> finished() const;
  // Like find_finished(), but returns null unless its bytes are known to be right, which may take
  // reading them all. It throws if that needs a source which has changed.
  std::shared_ptr<const FinishedShard> check_finished(unsigned threads);
  void close_finished();
  // Wraps a finished file that a predecessor had open. It touches no disk.
  std::shared_ptr<const FinishedShard> adopt_finished(File file) const;

  bool has(size_t index) const;
  // False if a look at the disk is sure to find nothing.
  bool may_have(size_t index) const;
  // Null unless the piece is there and matches its checksum.
  Piece load(size_t index, size_t slot);
  // Returns whether the chunk is now in the cache.
  bool store(size_t index, const std::vector<Piece>& pieces);

  uint64_t stored_bytes();
  // What stored_bytes() said last.
  uint64_t counted_bytes() const { return counted_bytes_; }

  // A file is speculative while it is filled ahead of any load. Nobody should wait for it.
  void note_warming() { is_warmed_ = true; }
  void note_load() { is_loaded_ = true; }
  bool is_speculative() const { return is_warmed_ && !is_loaded_; }

  enum class Claim : uint8_t { Writing, Finished, Busy, NoRoom };
  // Tries to become the one process that writes this file.
  Claim claim();
  // Publishes a full shard, checks a finished one if need be, and lets other processes write an
  // idle one. Returns whether there may be more to do later. Not to be called by two threads at
  // once.
  bool publish_or_release(bool closing, unsigned threads = 1);

 private:
  using Clock = std::chrono::steady_clock;

  std::shared_ptr<PartialShard> partial();
  void stop_writing(std::string_view failure);
  void flush_ahead(const PartialShard& files);

  const std::shared_ptr<const ChunkMap> chunks_;
  const bool needs_checksums_ = false;
  Digest key_;
  std::shared_ptr<CacheEntry> entry_;
  std::atomic<uint64_t> counted_bytes_ = 0;
  std::atomic<int64_t> vouched_time_ = 0;  // The checked change time of the last closed file.
  std::atomic<bool> is_warmed_ = false, is_loaded_ = false;

  // Held to change state, which may wait for the disk. Taken before `mutex_`.
  std::mutex role_mutex_;
  Clock::time_point retry_after_;
  bool warned_ = false;

  mutable std::mutex mutex_;  // No file is touched under it, not even to be closed.
  std::shared_ptr<const FinishedShard> finished_;
  std::shared_ptr<PartialShard> partial_;
  std::vector<bool> present_;
  State state_ = State::Reading;  // Changed only with both mutexes held.
  size_t writes_under_way_ = 0;
  Clock::time_point last_write_;
};

}  // namespace graftfs
