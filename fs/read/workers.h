#pragma once

#include <array>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace graftfs {

enum class Urgency : uint8_t { Demand, Prefetch };

// Threads that run tasks, demand before prefetch. A task reports its own errors.
class Workers {
 public:
  Workers(unsigned threads, const char* name);
  ~Workers() { stop(); }

  void submit(Urgency urgency, std::function<void()> task);
  // Waits for the tasks that have started, and drops the others, now and from now on.
  void stop();

 private:
  void run();

  std::mutex mutex_;
  std::condition_variable woken_;
  std::array<std::deque<std::function<void()>>, 2> queues_;
  bool stopped_ = false;
  std::vector<std::jthread> threads_;
};

}  // namespace graftfs
