#pragma once

#include <array>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace graftfs {

enum class Urgency : uint8_t { Demand, Prefetch };

using Moment = std::chrono::steady_clock::time_point;

// Threads that run tasks, demand before prefetch. A task reports its own errors. Thread-safe.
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
  // While paused, no task starts, so that a test can choose their order.
  void set_paused(bool paused);

  // Drops the tasks that have not started, now and from now on.
  void stop();
  // False if a task is still running or waiting then.
  bool wait_until_idle(Moment deadline);

 private:
  void add_thread();
  // These two need `mutex_`.
  size_t task_count() const {
    return running_[0] + running_[1] + queues_[0].size() + queues_[1].size();
  }
  size_t startable() const;
  void run();
  void join();

  const char* const name_;
  const unsigned most_, most_prefetching_;

  mutable std::mutex mutex_;  // Never held while a task runs or is destroyed.
  std::condition_variable woken_, idled_;
  std::array<std::deque<Task>, 2> queues_;  // By urgency, as is `running_`.
  std::array<unsigned, 2> running_{};
  bool paused_ = false, stopped_ = false;
  std::vector<std::jthread> threads_;
};

}  // namespace graftfs
