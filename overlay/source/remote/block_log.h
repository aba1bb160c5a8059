#pragma once

#include <string>

#include "base/digest.h"
#include "overlay/source/remote/block_index.h"

namespace graftfs {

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
