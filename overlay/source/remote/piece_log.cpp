#include "overlay/source/remote/piece_log.h"

#include <xxhash.h>

#include <cstring>

namespace graftfs {
namespace {

struct PieceLogEntry {
  uint64_t offset, length, checksum, own_checksum;

  uint64_t expected(uint64_t seed) const {
    return XXH3_64bits_withSeed(this, sizeof(*this) - sizeof(own_checksum), seed);
  }
};
static_assert(sizeof(PieceLogEntry) == PieceLog::kEntryBytes);

}  // namespace

PieceLog::PieceLog(const Digest& identity, uint64_t file_size)
    : seed_(XXH3_64bits(identity.data(), identity.size())), file_size_(file_size) {}

uint64_t PieceLog::checksum(uint64_t offset, ConstBytes bytes) const {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed_ + offset);
}

std::string PieceLog::entry(const StoredPiece& piece) const {
  PieceLogEntry words{piece.offset, piece.length, piece.checksum, 0};
  words.own_checksum = words.expected(seed_);
  return std::string(text_of(std::as_bytes(std::span(&words, 1))));
}

std::string PieceLog::withdrawal(const StoredPiece& piece) const {
  return entry({piece.offset, 0, piece.checksum});
}

size_t PieceLog::replay(ConstBytes text, PieceIndex& index, History& history) const {
  size_t done = 0;
  while (text.size() - done >= kEntryBytes) {
    PieceLogEntry words{};
    std::memcpy(&words, text.data() + done, sizeof(words));
    if (words.length > kMaxPieceBytes || words.offset > file_size_ ||
        words.length > file_size_ - words.offset || words.own_checksum != words.expected(seed_)) {
      ++done;  // A torn entry shifts all that follow it.
      continue;
    }
    const StoredPiece piece{words.offset, words.length, words.checksum};
    if (piece.length > 0) {
      index.add(piece);
    } else if (piece.offset < file_size_) {
      index.remove(piece);
      if (history.id != 0) history.id = words.expected(history.id) | 1;
    } else {
      history.failed |= piece.checksum == 0;
      if (history.id == 0) history.id = piece.checksum;
    }
    done += kEntryBytes;
  }
  return done;
}

}  // namespace graftfs
