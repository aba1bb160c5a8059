#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>

namespace graftfs {

// Takes the writes to one file in turn, as its file system would. A thread that finds another one
// writing leaves its write to that one and goes back to computing, where it would have spun on the
// inode's lock. It waits only while the backlog is full. Thread-safe.
class WriteQueue {
 public:
  // Once every call has returned without throwing, every write has run. What a write throws comes
  // out of the call that ran it.
  void submit(uint64_t bytes, std::function<void()> write);

 private:
  struct Write {
    uint64_t bytes;
    std::function<void()> run;
  };

  std::mutex mutex_;
  std::condition_variable shrunk_;
  std::deque<Write> backlog_;
  uint64_t backlog_bytes_ = 0;
  bool is_writing_ = false;
};

}  // namespace graftfs
