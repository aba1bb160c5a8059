#pragma once

#include <chrono>
#include <mutex>
#include <string>

namespace graftfs {

// A bar with rate and time left. Thread-safe.
class Progress {
 public:
  // Gets each new line of a bar from any thread, and "" once the work is over.
  using Draw = void (*)(std::string line);

  // No bar is drawn until this is called.
  static void draw_with(Draw draw);
  // Draws only if stderr is a terminal, or GRAFTFS_PROGRESS is 1.
  static void draw_on_stderr(std::string line);

  Progress(std::string label, uint64_t total_bytes);
  ~Progress();
  void advance(uint64_t bytes);

 private:
  using Clock = std::chrono::steady_clock;

  std::mutex mutex_;
  std::string label_;
  uint64_t total_, done_ = 0;
  bool drawn_ = false;
  Clock::time_point started_ = Clock::now(), last_drawn_ = started_;
};

}  // namespace graftfs
