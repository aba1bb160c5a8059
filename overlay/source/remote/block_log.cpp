#include "overlay/source/remote/block_log.h"

#include <xxhash.h>

#include <algorithm>
#include <cstring>
#include <iterator>

namespace graftfs {
namespace {

struct BlockLogEntry {
  uint64_t offset, length, checksum, own_checksum;

  uint64_t expected(uint64_t seed) const {
    return XXH3_64bits_withSeed(this, sizeof(*this) - sizeof(own_checksum), seed);
  }
};
static_assert(sizeof(BlockLogEntry) == BlockLog::kEntryBytes);

}  // namespace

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

BlockLog::BlockLog(const Digest& identity, uint64_t file_size)
    : seed_(XXH3_64bits(identity.data(), identity.size())), file_size_(file_size) {}

uint64_t BlockLog::checksum(uint64_t offset, ConstBytes bytes) const {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed_ + offset);
}

std::string BlockLog::entry(const StoredBlock& block) const {
  BlockLogEntry words{block.offset, block.length, block.checksum, 0};
  words.own_checksum = words.expected(seed_);
  return std::string(text_of(std::as_bytes(std::span(&words, 1))));
}

std::string BlockLog::withdrawal(const StoredBlock& block) const {
  return entry({block.offset, 0, block.checksum});
}

size_t BlockLog::replay(ConstBytes text, BlockIndex& index, History& history) const {
  size_t done = 0;
  while (text.size() - done >= kEntryBytes) {
    BlockLogEntry words{};
    std::memcpy(&words, text.data() + done, sizeof(words));
    if (words.length > kMaxBlockBytes || words.offset > file_size_ ||
        words.length > file_size_ - words.offset || words.own_checksum != words.expected(seed_)) {
      ++done;  // A torn entry shifts all that follow it.
      continue;
    }
    const StoredBlock block{words.offset, words.length, words.checksum};
    if (block.length > 0) {
      index.add(block);
    } else if (block.offset < file_size_) {
      index.remove(block);
      if (history.id != 0) history.id = words.expected(history.id) | 1;
    } else {
      history.failed |= block.checksum == 0;
      if (history.id == 0) history.id = block.checksum;
    }
    done += kEntryBytes;
  }
  return done;
}

}  // namespace graftfs
