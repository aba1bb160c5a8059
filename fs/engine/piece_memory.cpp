#include "fs/engine/piece_memory.h"

namespace graftfs {

// A piece that moves is in the second before it leaves the first, so this order cannot miss it.
Piece PieceMemory::find(const Key& key) {
  const auto unread = unread_.find(key);
  return unread ? unread->piece : read_.find(key);
}

void PieceMemory::add(const Key& key, const Piece& piece) {
  const auto unread = std::make_shared<Unread>();
  unread->piece = piece;
  unread_.insert(key, unread, piece->size());
}

void PieceMemory::note_served(const Key& key, uint64_t bytes) {
  const auto unread = unread_.find(key);
  if (!unread || (unread->served += bytes) < unread->piece->size()) return;
  read_.insert(key, unread->piece, unread->piece->size());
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
