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
    for (bytes_ += order_.back().bytes; bytes_ > budget_ && order_.size() > 1;) {
      bytes_ -= order_.front().bytes;
      places_.erase(order_.front().key);
      evicted.splice(evicted.end(), order_, order_.begin());
    }
  }

 private:
  static constexpr uint64_t kOverheadBytes = 512;  // So that tiny values count too.

  struct Item {
    Key key;
    std::shared_ptr<const Value> value;
    uint64_t bytes;
  };

  std::mutex mutex_;
  uint64_t budget_, bytes_ = 0;
  std::list<Item> order_;  // Oldest first.
  std::map<Key, typename std::list<Item>::iterator> places_;
};

}  // namespace graftfs
