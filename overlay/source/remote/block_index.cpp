#include "overlay/source/remote/block_index.h"

#include <algorithm>
#include <iterator>

namespace graftfs {

void BlockIndex::add(const StoredBlock& block) {
  if (const auto earlier = at(block.offset); earlier && earlier->end() >= block.end()) return;
  auto later = by_offset_.lower_bound(block.offset);
  while (later != by_offset_.end() && later->second.end() <= block.end()) {
    later = by_offset_.erase(later);
  }
  by_offset_.emplace_hint(later, block.offset, block);
}

StoredBlock* BlockIndex::find_same(const StoredBlock& block) {
  const auto found = by_offset_.find(block.offset);
  const bool same = found != by_offset_.end() && found->second.checksum == block.checksum &&
                    found->second.temporary == block.temporary;
  return same ? &found->second : nullptr;
}

void BlockIndex::remove(const StoredBlock& block) {
  if (find_same(block) != nullptr) by_offset_.erase(block.offset);
}

void BlockIndex::mark_checked(const StoredBlock& block, int64_t change_time) {
  if (StoredBlock* same = find_same(block)) same->checked_at = change_time;
}

std::optional<StoredBlock> BlockIndex::at(uint64_t offset) const {
  const auto after = by_offset_.upper_bound(offset);
  if (after == by_offset_.begin() || std::prev(after)->second.end() <= offset) return std::nullopt;
  return std::prev(after)->second;
}

uint64_t BlockIndex::next_start(uint64_t offset) const {
  const auto next = by_offset_.upper_bound(offset);
  return next == by_offset_.end() ? UINT64_MAX : next->first;
}

Ranges BlockIndex::missing(const Ranges& ranges) const {
  Ranges gaps;
  for (const ByteRange& range : ranges) {
    for (uint64_t offset = range.offset; offset < end_of(range);) {
      if (const auto block = at(offset)) {
        offset = block->end();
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
