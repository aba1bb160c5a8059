#pragma once

#include <map>

#include "base/bytes.h"
#include "base/workers.h"

namespace graftfs {

// Writes to the cache after readers have been answered. Compute pauses briefly for a disk that is
// only just behind. For a slower one, writes are put off until the mount is idle. Thread-safe.
class WriteBehind {
 public:
  static constexpr uint64_t kBacklogBytes = 32 * kMiB;
  static constexpr auto kLongestPause = std::chrono::milliseconds(250);

  struct Write {
    uint64_t bytes;  // Of memory that `run` holds.
    Workers::Task run;
    // Called in its place, much later, if it is put off. It makes the bytes and submits them anew.
    Workers::Task redo;
  };

  explicit WriteBehind(Workers& compute) : compute_(compute) {}

  // Never waits. The writes of one `file` run one at a time, since its inode has one lock.
  // Returns false if the write is put off.
  bool submit(const void* file, Write write);
  // Ends a pause that has lasted too long, and resumes what was put off. Call it often.
  void tick(Moment now);

  Workers& workers() { return writers_; }

 private:
  enum class State : uint8_t {
    Flowing,
    Pausing,    // Until half of the backlog is written, or for kLongestPause.
    PuttingOff  // Until all of it is.
  };

  void drain(const void* file);
  void enter(State state);

  Workers& compute_;
  std::mutex mutex_;  // Taken before those of the workers.
  // A file is here while one task drains it. The write at the front may be running.
  std::map<const void*, std::deque<Write>> backlog_;
  uint64_t backlog_bytes_ = 0;
  std::deque<Write> put_off_;  // Without their `run`.
  State state_ = State::Flowing;
  Moment entered_;
  Workers writers_{"graftfs-write", 1, 8};
};

}  // namespace graftfs
