#pragma once

#include <deque>
#include <functional>
#include <mutex>

#include "fs/cache/inventory.h"

namespace graftfs {

// Keeps a cache within its limit without counting every entry each time. Processes share a running
// total in the lock file. A crash or a prune can make it drift, so each process counts afresh at
// first and from time to time. Thread-safe.
class Quota {
 public:
  Quota(Path folder, std::optional<uint64_t> limit)
      : folder_(std::move(folder)), wanted_limit_(limit) {}

  // Evicts unused entries until `bytes` in all fit for `key`, and calls `record` while no other
  // process can reserve. If they cannot fit, it evicts nothing and returns false.
  bool reserve(const Digest& key, uint64_t bytes, const std::function<void()>& record);

 private:
  using Clock = std::chrono::steady_clock;

  uint64_t count();
  uint64_t evict_down_to(uint64_t goal, uint64_t total, const LockFile& locks);

  const Path folder_;
  const std::optional<uint64_t> wanted_limit_;

  std::mutex mutex_;  // Taken before the inventory lock.
  // As of the last count.
  std::optional<Clock::time_point> counted_at_;
  Clock::duration counting_time_{};
  uint64_t limit_ = 0, unused_bytes_ = 0;
  std::deque<CacheItem> unused_;  // Least recently used first.
};

}  // namespace graftfs
