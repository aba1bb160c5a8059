#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <thread>

namespace graftfs {

// Throws that `what` cannot be started, with the limits that may be the cause.
[[noreturn]] void fail_to_start(std::string_view what, int code);

// `name` is what `top` shows, of at most 15 bytes.
std::jthread start_thread(const char* name, std::function<void(const std::stop_token&)> body);

// Calls `action` after every `pause`, until the thread is stopped. What it throws is logged.
std::jthread keep_calling(const char* name, std::chrono::milliseconds pause,
                          std::function<void()> action);

// Spaces out a task that is repeated, so that it takes a small share of a core however much it has
// to look at. For one thread at a time.
class Pace {
 public:
  explicit Pace(std::chrono::milliseconds least_pause) : least_pause_(least_pause) {}

  // Thread-safe.
  bool is_due() const { return std::chrono::steady_clock::now() >= due_.load(); }
  void run(const std::function<void()>& task);
  // The next run comes after the least pause, whatever it costs. Thread-safe.
  void hurry() { due_ = std::chrono::steady_clock::now() + least_pause_; }

 private:
  const std::chrono::milliseconds least_pause_;
  std::chrono::nanoseconds last_cost_{};
  std::atomic<std::chrono::steady_clock::time_point> due_{};
};

}  // namespace graftfs
