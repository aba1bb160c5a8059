#pragma once

#include <atomic>
#include <chrono>
#include <mutex>

#include "fs/cache/cache.h"
#include "fs/cache/finished_shard.h"
#include "fs/cache/partial_shard.h"

namespace graftfs {

// What the cache holds of one composed file: nothing, some chunks, or all of it. No call throws
// for a fault of the cache, which only makes it hold less. Thread-safe. Only the const methods
// never wait for the disk.
class CachedShard {
 public:
  // With a null cache it holds nothing.
  CachedShard(Cache* cache, const ViewFilePtr& file, std::string_view label);

  const ChunkMap& chunks() const { return chunks_; }
  const Digest& key() const { return key_; }
  CacheEntry* entry() const { return entry_.get(); }
  // False if the key was only borrowed, to read a finished file beside an unchecked download.
  bool may_add();

  // Looks again at the disk, where another process may have finished or removed the file.
  std::shared_ptr<const FinishedShard> find_finished();
  // What was found last.
  std::shared_ptr<const FinishedShard> finished() const;
  void drop_finished(const std::shared_ptr<const FinishedShard>& damaged);
  void close_finished();

  bool has(size_t index) const;
  // Null unless the piece is there and sound.
  Piece load(size_t index, size_t slot);
  // Returns whether the chunk is now in the cache.
  bool store(size_t index, const std::vector<Piece>& pieces);
  void restore_reduction(const Reduction& reduction);
  void store_reduction(const Reduction& reduction);
  uint64_t stored_bytes();
  // What stored_bytes() said last.
  uint64_t counted_bytes() const { return counted_bytes_; }

  enum class Claim : uint8_t { Writing, Finished, Busy, NoRoom };
  // Tries to become the one process that writes this file.
  Claim claim();
  // Publishes a full shard, and lets other processes write an idle one. Returns whether there
  // may be more to do later. Not to be called by two threads at once.
  bool tend(bool closing, unsigned threads = 1);

 private:
  using Clock = std::chrono::steady_clock;

  const SumsLayout& sums_layout();
  std::shared_ptr<PartialShard> partial();
  bool write(const std::function<void(const PartialShard&)>& action);
  void stop_writing(std::string_view failure);

  ChunkMap chunks_;
  Digest key_;
  std::shared_ptr<CacheEntry> entry_;
  std::atomic<uint64_t> counted_bytes_ = 0;
  std::once_flag layout_made_;
  std::optional<SumsLayout> sums_layout_;

  // Held to start or stop writing, which may wait for the disk. Taken before `mutex_`.
  std::mutex role_mutex_;
  Clock::time_point retry_after_;
  bool warned_ = false;

  mutable std::mutex mutex_;  // No file is touched under it, not even to be closed.
  std::shared_ptr<const FinishedShard> finished_;
  std::shared_ptr<PartialShard> partial_;
  std::vector<bool> present_;
  bool is_writer_ = false, publishing_ = false;
  size_t writes_under_way_ = 0;
  Clock::time_point last_write_;
};

}  // namespace graftfs
