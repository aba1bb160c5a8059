#include "fs/engine/piece_cache.h"

namespace graftfs {
namespace {

// With its bookkeeping, so that tiny pieces count too.
uint64_t charge_for(const Piece& piece) { return piece->size() + 256; }

}  // namespace

Piece PieceCache::find(const Key& key) {
  const std::lock_guard lock(mutex_);
  const auto place = places_.find(key);
  if (place == places_.end()) return nullptr;
  order_.splice(order_.end(), order_, place->second);
  return place->second->second;
}

void PieceCache::insert(const Key& key, const Piece& piece) {
  Order evicted;  // Freed after the lock is released.
  const std::lock_guard lock(mutex_);
  if (places_.contains(key)) return;
  places_.emplace(key, order_.emplace(order_.end(), key, piece));
  for (bytes_ += charge_for(piece); bytes_ > budget_ && order_.size() > 1;) {
    bytes_ -= charge_for(order_.front().second);
    places_.erase(order_.front().first);
    evicted.splice(evicted.end(), order_, order_.begin());
  }
}

}  // namespace graftfs
