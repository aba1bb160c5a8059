#include "overlay/source/remote/block_log.h"

#include <xxhash.h>

#include <cstring>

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
