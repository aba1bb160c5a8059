#pragma once

#include <condition_variable>
#include <set>
#include <thread>

#include "fs/cache/cached_shard.h"

namespace graftfs {

// Publishes full shards and releases idle ones in the background, so that no reader waits for a
// sync.
class Janitor {
 public:
  // It finishes that many shards at once, and checks each with as many threads.
  explicit Janitor(unsigned threads);

  void watch(const std::shared_ptr<CachedShard>& shard);
  // Publishes whatever is full, so that the next mount finds it finished, as the destructor does.
  // False if that has not ended by the deadline.
  bool finish(std::chrono::steady_clock::time_point deadline);

 private:
  void run(const std::stop_token& stop);

  const unsigned threads_;
  std::mutex mutex_;
  std::condition_variable_any woken_;
  std::set<std::shared_ptr<CachedShard>> watched_;
  bool has_ended_ = false;
  std::jthread thread_;
};

}  // namespace graftfs
