#pragma once

#include <condition_variable>
#include <map>
#include <set>
#include <thread>

#include "base/budget.h"
#include "base/threads.h"
#include "fs/cache/cached_shard.h"

namespace graftfs {

// Writes to the cache after readers have been answered, and never makes them wait. A write that
// would overfill the backlog is put off until the load is over. Thread-safe.
class WriteBehind {
 public:
  // How long after the last write was put off a load counts as over.
  static constexpr auto kQuietTime = std::chrono::milliseconds(500);

  // Makes the bytes again and submits them anew, and then calls `done` from any thread.
  using Redo = std::function<void(const Workers::Task& done)>;

  struct Write {
    uint64_t bytes;  // The memory that `run` holds.
    Workers::Task run;
    Redo redo;  // Null if it is never put off.
  };

  WriteBehind(const Budget& budget, Workers& compute)
      : budget_(budget), compute_(compute), writers_("graftfs-write", 1, budget.writers) {}

  // Never waits. Returns false if the write is put off.
  bool submit(const void* file, Write write);
  // Resumes some of what was put off, if nothing else is going on. Call it often.
  void tick(Moment now);
  // Resumes all of it, and waits until that is written, makes no progress or is out of time.
  void catch_up(Moment deadline);

  Workers& workers() { return writers_; }

 private:
  struct FileBacklog {
    std::deque<Write> waiting;
    unsigned drainers = 0;  // At least one, since the last removes the entry.
  };

  void drain(const void* file);
  void resume(std::unique_lock<std::mutex>& lock);

  const Budget& budget_;
  Workers& compute_;
  std::mutex mutex_;  // Taken before those of the workers.
  std::condition_variable progressed_;
  std::map<const void*, FileBacklog> backlog_;
  uint64_t backlog_bytes_ = 0;  // Waiting or being written.
  std::deque<Write> put_off_;   // Without their `run`.
  size_t redoing_ = 0;
  Moment last_put_off_;
  Workers writers_;
};

// Publishes full shards and releases idle ones in the background, so that no reader waits for a
// sync.
class Janitor {
 public:
  // It finishes that many shards at once, and checks each with as many threads.
  explicit Janitor(unsigned threads);

  void watch(const std::shared_ptr<CachedShard>& shard);
  // Publishes whatever is full, so that the next mount finds it finished, as the destructor does.
  // It neither starts on a speculative shard nor waits for one. False if it is still at work.
  bool finish(std::chrono::steady_clock::time_point deadline);

 private:
  void run(const std::stop_token& stop);

  const unsigned threads_;
  std::mutex mutex_;
  std::condition_variable_any woken_;
  std::set<std::shared_ptr<CachedShard>> watched_;
  std::set<const CachedShard*> in_hand_;  // Those of this round that it is not yet done with.
  bool has_ended_ = false;
  std::jthread thread_;
};

}  // namespace graftfs
