#pragma once

#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <vector>

#include "fs/cache/lock_file.h"
#include "fs/cache/records.h"

namespace graftfs {

inline constexpr std::string_view kEntryRecordFile = "entry.json";
inline constexpr std::string_view kFinishedShardFile = "shard";
inline constexpr std::string_view kNotesFolder = "notes";
// An entry whose blocks are shared with its source, so that only its reservation counts.
inline constexpr std::string_view kCloneKind = "clone";

struct CacheItem {
  Digest key;
  EntryRecord record;
  uint64_t disk_bytes;
  int64_t last_used = 0;  // Nanoseconds since 1970.
  bool in_use = false, finished = false;

  // Its reservation counts against the limit too, since a sparse file may still fill.
  uint64_t charge() const { return std::max(disk_bytes, record.reserved); }
};

// What a cache held at one moment. Taking it locks nothing, so it holds nobody up.
class CacheInventory {
 public:
  explicit CacheInventory(const Path& folder);

  // Least recently used first.
  const std::vector<CacheItem>& items() const { return items_; }
  // The bytes that the whole cache counts against the limit.
  uint64_t total() const;
  // `wanted`, or by default half of the space that the cache could grow to.
  uint64_t limit(std::optional<uint64_t> wanted) const {
    return std::min(wanted.value_or(reach_ / 2), reach_);
  }

 private:
  std::vector<CacheItem> items_;
  uint64_t overhead_;  // The cache's own folders and notes.
  uint64_t reach_;
};

// The bytes that an entry now counts against the limit, or 0 if it does not exist.
uint64_t charge_of(const Path& folder, const Digest& key);
// Removes an entry unless it is in use.
bool evict(const Path& folder, const LockFile& locks, const Digest& key);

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
