#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <mutex>

namespace graftfs {

// The values used most recently, within a budget of memory. Thread-safe.
template <typename Key, typename Value>
class Lru {
 public:
  explicit Lru(uint64_t budget) : budget_(budget) {}

  std::shared_ptr<const Value> find(const Key& key) {
    const std::lock_guard lock(mutex_);
    const auto place = places_.find(key);
    if (place == places_.end()) return nullptr;
    order_.splice(order_.end(), order_, place->second);
    return place->second->value;
  }

  // The newest value stays even if it alone is over the budget.
  void insert(const Key& key, std::shared_ptr<const Value> value, uint64_t bytes) {
    std::list<Item> evicted;  // Freed after the lock is released.
    const std::lock_guard lock(mutex_);
    if (places_.contains(key)) return;
    places_[key] = order_.insert(order_.end(), {key, std::move(value), bytes + kOverheadBytes});
    for (bytes_ += order_.back().bytes; bytes_ > budget_ && order_.size() > 1;)
      take_out(order_.begin(), evicted);
  }

  void erase(const Key& key) {
    std::list<Item> erased;  // Freed after the lock is released.
    const std::lock_guard lock(mutex_);
    if (const auto place = places_.find(key); place != places_.end())
      take_out(place->second, erased);
  }

 private:
  static constexpr uint64_t kOverheadBytes = 512;  // So that tiny values count too.

  struct Item {
    Key key;
    std::shared_ptr<const Value> value;
    uint64_t bytes;
  };

  // Needs `mutex_`.
  void take_out(typename std::list<Item>::iterator item, std::list<Item>& into) {
    bytes_ -= item->bytes;
    places_.erase(item->key);
    into.splice(into.end(), order_, item);
  }

  std::mutex mutex_;
  uint64_t budget_, bytes_ = 0;
  std::list<Item> order_;  // Oldest first.
  std::map<Key, typename std::list<Item>::iterator> places_;
};

}  // namespace graftfs
