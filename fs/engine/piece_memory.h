#pragma once

#include <atomic>

#include "base/budget.h"
#include "base/lru.h"
#include "base/workers.h"
#include "fs/cache/chunk_map.h"

namespace graftfs {

// The computed pieces that a mount has in memory. Those that have been read cannot push out those
// that wait for their reader, and the readers share one allowance for prefetch, so a fast reader
// takes nothing from a slow one. Thread-safe.
class PieceMemory {
 public:
  // A number for the file, and the piece's number in it.
  using Key = std::pair<uint64_t, size_t>;

  explicit PieceMemory(const Budget& budget)
      : prefetch_bytes_(budget.prefetch_bytes),
        unread_(budget.unread_piece_bytes),
        read_(budget.read_piece_bytes) {}

  Piece find(const Key& key);
  void add(const Key& key, const Piece& piece);
  // It counts as read once as many bytes of it have been served as it has.
  void note_served(const Key& key, uint64_t bytes);

  // Counts `reader` as at work for the next moment.
  void note_reader(uint64_t reader, Moment now);
  // How far to compute ahead of each.
  uint64_t prefetch_share();

 private:
  struct Unread {
    Piece piece;
    mutable std::atomic<uint64_t> served = 0;
  };

  const uint64_t prefetch_bytes_;
  Lru<Key, Unread> unread_;
  Lru<Key, Buffer> read_;

  std::mutex mutex_;  // Only for `last_reads_`.
  std::map<uint64_t, Moment> last_reads_;
};

}  // namespace graftfs
