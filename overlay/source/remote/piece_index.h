#pragma once

#include <map>
#include <optional>

#include "overlay/source/remote/ranges.h"

namespace graftfs {

// A run of a Hub file that was downloaded and stored.
struct StoredPiece {
  uint64_t offset, length, checksum;
  bool temporary = false;   // In the temporary file, not the cache's.
  int64_t checked_at = -1;  // The change time its file had when the checksum last matched.

  uint64_t end() const { return offset + length; }
};

// Pieces may overlap, since processes download without asking each other, but none lies inside
// another. So they are in order of their ends too.
class PieceIndex {
 public:
  void add(const StoredPiece& piece);
  // Each acts only if that very piece is still there.
  void remove(const StoredPiece& piece);
  void mark_checked(const StoredPiece& piece, int64_t change_time);

  std::optional<StoredPiece> at(uint64_t offset) const;
  // Where the first piece after `offset` starts; UINT64_MAX if there is none.
  uint64_t next_start(uint64_t offset) const;
  Ranges missing(const Ranges& ranges) const;

 private:
  StoredPiece* find_same(const StoredPiece& piece);

  std::map<uint64_t, StoredPiece> by_offset_;
};

}  // namespace graftfs
