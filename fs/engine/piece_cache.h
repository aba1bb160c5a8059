#pragma once

#include <list>
#include <map>
#include <mutex>

#include "fs/cache/chunk_map.h"

namespace graftfs {

// The pieces used most recently, within a fixed budget of memory. Thread-safe.
class PieceCache {
 public:
  // A number for the file, and the piece's number in it.
  using Key = std::pair<uint64_t, size_t>;

  explicit PieceCache(uint64_t budget) : budget_(budget) {}

  Piece find(const Key& key);
  void insert(const Key& key, const Piece& piece);

 private:
  using Order = std::list<std::pair<Key, Piece>>;

  std::mutex mutex_;
  uint64_t budget_, bytes_ = 0;
  Order order_;  // Oldest first.
  std::map<Key, Order::iterator> places_;
};

}  // namespace graftfs
