#pragma once

#include <map>
#include <optional>
#include <string>

#include "base/digest.h"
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

inline constexpr uint64_t kMaxBlockBytes = kMiB;

// The record of which blocks a cache file holds, which any process may append to without a lock.
// Each entry is four 64-bit words: offset, length (0 withdraws the block), the block's checksum,
// and a checksum of those three. Whatever else the file holds is skipped.
//
// An entry of length 0 at the file's end is a mark. Its third word is a random number, the first
// of which names the download, or 0 once the download has failed its hash.
class BlockLog {
 public:
  static constexpr uint64_t kEntryBytes = 32;

  // What the marks and withdrawals so far say of the download.
  struct History {
    // 0 until it is named. A withdrawal changes it, since other bytes may take the block's place.
    uint64_t id = 0;
    bool failed = false;
  };

  // Checksums depend on `identity`, so one file's blocks never pass for another's.
  BlockLog(const Digest& identity, uint64_t file_size);

  uint64_t checksum(uint64_t offset, ConstBytes bytes) const;
  std::string entry(const StoredBlock& block) const;
  std::string withdrawal(const StoredBlock& block) const;
  std::string mark(uint64_t number) const { return entry({file_size_, 0, number}); }
  // Applies the entries in `text`. Returns how much of it is dealt with: the rest may be the
  // start of an entry.
  size_t replay(ConstBytes text, BlockIndex& index, History& history) const;

 private:
  uint64_t seed_, file_size_;
};

}  // namespace graftfs
