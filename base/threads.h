#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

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

// A reader waits for a demand, and is about to need a prefetch. Nobody has asked for spare work.
enum class Urgency : uint8_t { Demand, Prefetch, Spare };

using Moment = std::chrono::steady_clock::time_point;

// Threads that run tasks, the most urgent first. A task reports its own errors. Thread-safe.
class Workers {
 public:
  using Task = std::function<void()>;

  // A pool whose tasks wait keeps half of its threads for demand.
  enum class Tasks : uint8_t { Wait, Compute };

  // Starts `least` threads or throws. Up to `most` start as tasks find none free.
  Workers(const char* name, unsigned least, unsigned most, Tasks tasks = Tasks::Wait);
  ~Workers() { join(); }

  void submit(Urgency urgency, Task task);
  // Whether no task is running or waiting.
  bool is_idle() const;
  // How many spare tasks a pool that computes may run at once. At first, it is one.
  void set_spare_threads(unsigned count);
  // While paused, no task starts, so that a test can choose their order.
  void set_paused(bool paused);

  // Drops the tasks that have not started, now and from now on.
  void stop();
  // False if a task is still running or waiting then.
  bool wait_until_idle(Moment deadline);

 private:
  void add_thread();
  // These three need `mutex_`.
  size_t running() const { return running_[0] + running_[1] + running_[2]; }
  size_t task_count() const {
    return running() + queues_[0].size() + queues_[1].size() + queues_[2].size();
  }
  size_t startable() const;
  void run();
  void join();

  const char* const name_;
  const unsigned most_, most_prefetching_;

  mutable std::mutex mutex_;  // Never held while a task runs or is destroyed.
  std::condition_variable woken_, idled_;
  std::array<std::deque<Task>, 3> queues_;  // By urgency, as is `running_`.
  std::array<unsigned, 3> running_{};
  unsigned most_spare_;
  bool paused_ = false, stopped_ = false;
  std::vector<std::jthread> threads_;
};

}  // namespace graftfs
