#include "overlay/source/remote/piece_index.h"

#include <algorithm>
#include <iterator>

namespace graftfs {

void PieceIndex::add(const StoredPiece& piece) {
  if (const auto earlier = at(piece.offset); earlier && earlier->end() >= piece.end()) return;
  auto later = by_offset_.lower_bound(piece.offset);
  while (later != by_offset_.end() && later->second.end() <= piece.end()) {
    later = by_offset_.erase(later);
  }
  by_offset_.emplace_hint(later, piece.offset, piece);
}

StoredPiece* PieceIndex::find_same(const StoredPiece& piece) {
  const auto found = by_offset_.find(piece.offset);
  const bool same = found != by_offset_.end() && found->second.checksum == piece.checksum &&
                    found->second.temporary == piece.temporary;
  return same ? &found->second : nullptr;
}

void PieceIndex::remove(const StoredPiece& piece) {
  if (find_same(piece) != nullptr) by_offset_.erase(piece.offset);
}

void PieceIndex::mark_checked(const StoredPiece& piece, int64_t change_time) {
  if (StoredPiece* same = find_same(piece)) same->checked_at = change_time;
}

std::optional<StoredPiece> PieceIndex::at(uint64_t offset) const {
  const auto after = by_offset_.upper_bound(offset);
  if (after == by_offset_.begin() || std::prev(after)->second.end() <= offset) return std::nullopt;
  return std::prev(after)->second;
}

uint64_t PieceIndex::next_start(uint64_t offset) const {
  const auto next = by_offset_.upper_bound(offset);
  return next == by_offset_.end() ? UINT64_MAX : next->first;
}

Ranges PieceIndex::missing(const Ranges& ranges) const {
  Ranges gaps;
  for (const ByteRange& range : ranges) {
    for (uint64_t offset = range.offset; offset < end_of(range);) {
      if (const auto piece = at(offset)) {
        offset = piece->end();
        continue;
      }
      const uint64_t stop = std::min(next_start(offset), end_of(range));
      gaps.push_back({offset, stop - offset});
      offset = stop;
    }
  }
  return gaps;
}

}  // namespace graftfs
