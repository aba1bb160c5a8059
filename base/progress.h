#pragma once

#include <chrono>
#include <mutex>
#include <string>

namespace graftfs {

// A bar with rate and time left, drawn on stderr when that is a terminal. Thread-safe.
class Progress {
 public:
  Progress(std::string label, uint64_t total_bytes);
  ~Progress();
  void advance(uint64_t bytes);

 private:
  using Clock = std::chrono::steady_clock;

  std::mutex mutex_;
  std::string label_;
  uint64_t total_, done_ = 0;
  bool visible_, drawn_ = false;
  Clock::time_point started_ = Clock::now(), last_drawn_ = started_;
};

}  // namespace graftfs
