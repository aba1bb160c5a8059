#pragma once

#include <map>
#include <optional>

#include "base/ranges.h"

namespace graftfs {

// A run of a Hub file that was downloaded and stored.
struct StoredBlock {
  uint64_t offset, length, checksum;
  bool temporary = false;   // In the temporary file, not the cache's.
  int64_t checked_at = -1;  // The change time its file had when the checksum last matched.

  uint64_t end() const { return offset + length; }
};

// Blocks may overlap, since processes download without asking each other, but none lies inside
// another. So they are in order of their ends too.
class BlockIndex {
 public:
  void add(const StoredBlock& block);
  // Each acts only if that very block is still there.
  void remove(const StoredBlock& block);
  void mark_checked(const StoredBlock& block, int64_t change_time);

  std::optional<StoredBlock> at(uint64_t offset) const;
  // Where the first block after `offset` starts; UINT64_MAX if there is none.
  uint64_t next_start(uint64_t offset) const;
  Ranges missing(const Ranges& ranges) const;

 private:
  StoredBlock* find_same(const StoredBlock& block);

  std::map<uint64_t, StoredBlock> by_offset_;
};

}  // namespace graftfs
