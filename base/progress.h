#pragma once

#include <chrono>
#include <mutex>
#include <string>

namespace graftfs {

// A bar with rate and time left, drawn on stderr. Thread-safe.
class Progress {
 public:
  // No bar is drawn unless a program calls this at its start, and stderr is a terminal.
  static void enable();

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
