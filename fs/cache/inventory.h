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
  int64_t last_used;  // Nanoseconds since 1970.
  bool in_use, finished;

  // What it counts for against the limit: a sparse file may still fill.
  uint64_t charge() const { return std::max(disk_bytes, record.reserved); }
};

// What a cache holds. No other process adds or evicts an entry while this lives.
class Inventory {
 public:
  explicit Inventory(Path folder);

  // Least recently used first.
  const std::vector<CacheItem>& items() const { return items_; }
  // `wanted`, or by default half of the space that the cache could grow to.
  uint64_t limit(std::optional<uint64_t> wanted) const;
  // Evicts unused entries until `bytes` for `key` fit. If they cannot, evicts nothing.
  bool make_room(const Digest& key, uint64_t bytes, uint64_t limit);
  // Evicts unused entries until the rest fit in `limit`, and returns them.
  std::vector<CacheItem> trim(uint64_t limit);

 private:
  Path folder_;
  LockFile locks_;
  std::vector<CacheItem> items_;
  uint64_t overhead_;  // The cache's own folders and notes.
};

}  // namespace graftfs
