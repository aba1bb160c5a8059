#pragma once

#include <string>

#include "overlay/hub/piece_index.h"
#include "overlay/support/digest.h"

namespace graftfs {

inline constexpr uint64_t kMaxPieceBytes = kMiB;

// The record of which pieces a cache file holds, which any process may append to without a lock.
// Each entry is four 64-bit words: offset, length (0 withdraws the piece), the piece's checksum,
// and a checksum of those three. Whatever else the file holds is skipped.
class PieceLog {
 public:
  static constexpr uint64_t kEntryBytes = 32;

  // Checksums depend on `identity`, so one file's pieces never pass for another's.
  PieceLog(const Digest& identity, uint64_t file_size);

  uint64_t checksum(uint64_t offset, ConstBytes bytes) const;
  std::string entry(const StoredPiece& piece) const;
  std::string withdrawal(const StoredPiece& piece) const;
  // Applies the entries in `text`. Returns how much of it is dealt with: the rest may be the
  // start of an entry.
  size_t replay(ConstBytes text, PieceIndex& index) const;

 private:
  uint64_t seed_, file_size_;
};

}  // namespace graftfs
