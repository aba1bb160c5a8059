#pragma once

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

  // What it counts for against the limit: a sparse file may still fill.
  uint64_t charge() const { return std::max(disk_bytes, record.reserved); }
};

// What a cache held at one moment. Taking it locks nothing, so it holds nobody up.
class Inventory {
 public:
  explicit Inventory(const Path& folder);

  // Least recently used first.
  const std::vector<CacheItem>& items() const { return items_; }
  // What all of it counts for against the limit.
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

// What an entry counts for now; 0 if there is none.
uint64_t charge_of(const Path& folder, const Digest& key);
// Removes an entry unless it is in use.
bool evict(const Path& folder, const LockFile& locks, const Digest& key);

}  // namespace graftfs
