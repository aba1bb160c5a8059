#include "fs/engine/piece_memory.h"

namespace graftfs {

// A piece that moves is in the second before it leaves the first, so this order cannot miss it.
Piece PieceMemory::find(const Key& key) {
  if (Piece piece = unread_.find(key)) return piece;
  return read_.find(key);
}

void PieceMemory::mark_read(const Key& key, const Piece& piece) {
  read_.insert(key, piece, piece->size());
  unread_.erase(key);
}

void PieceMemory::note_reader(uint64_t reader, Moment now) {
  constexpr auto kLongestPause = std::chrono::seconds(1);
  const std::lock_guard lock(mutex_);
  last_reads_[reader] = now;
  std::erase_if(last_reads_, [&](const auto& last) { return now - last.second > kLongestPause; });
}

uint64_t PieceMemory::prefetch_share() {
  const std::lock_guard lock(mutex_);
  return prefetch_bytes_ / std::max<size_t>(last_reads_.size(), 1);
}

}  // namespace graftfs
