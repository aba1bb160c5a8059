#include "base/threads.h"

#include <pthread.h>

#include <utility>

#include "base/bytes.h"
#include "base/error.h"
#include "base/log.h"

namespace graftfs {

void fail_to_start(std::string_view what, int code) {
  fail(
      "cannot start {}: {}; lower --threads, or raise the limit on processes (`ulimit -u`, "
      "TasksMax, pids.max) or on memory (`ulimit -v`)",
      what, std::generic_category().message(code));
}

std::jthread start_thread(const char* name, std::function<void(const std::stop_token&)> body) try {
  return std::jthread([name, body = std::move(body)](const std::stop_token& stop) {
    ::pthread_setname_np(::pthread_self(), name);
    body(stop);
  });
} catch (const std::system_error& error) {
  fail_to_start("a thread", error.code().value());
}

std::jthread keep_calling(const char* name, std::chrono::milliseconds pause,
                          std::function<void()> action) {
  return start_thread(name, [pause, action = std::move(action)](const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any never;
    while (!never.wait_for(lock, stop, pause, [&] { return stop.stop_requested(); })) {
      try {
        action();
      } catch (const std::exception& error) {
        logger().error("{}", describe(error));
      }
    }
  });
}

// One costly run, which had something to do, does not delay the next.
void Pace::run(const std::function<void()>& task) {
  constexpr int kPausePerCost = 200;
  const auto used = [] {
    timespec time{};
    ::clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
  };
  hurry();
  const auto before = used();
  task();
  const auto cost = used() - before;
  const auto pause = kPausePerCost * std::min(cost, std::exchange(last_cost_, cost));
  due_ = std::chrono::steady_clock::now() + std::max<std::chrono::nanoseconds>(least_pause_, pause);
}

Workers::Workers(const char* name, unsigned least, unsigned most, Tasks tasks)
    : name_(name),
      most_(most),
      most_prefetching_(tasks == Tasks::Compute ? most : ceil_div(most, 2)),
      most_spare_(tasks == Tasks::Compute ? 1 : most) {
  try {
    const std::lock_guard lock(mutex_);
    while (threads_.size() < least) add_thread();
  } catch (...) {
    join();
    throw;
  }
}

void Workers::add_thread() {
  threads_.reserve(most_);
  threads_.push_back(start_thread(name_, [this](const std::stop_token&) { run(); }));
}

size_t Workers::startable() const {
  if (paused_) return 0;
  const size_t spare =
      std::min<size_t>(queues_[2].size(), most_spare_ - std::min(most_spare_, running_[2]));
  return queues_[0].size() +
         std::min<size_t>(queues_[1].size() + spare, most_prefetching_ - running_[1] - running_[2]);
}

void Workers::submit(Urgency urgency, Task task) {
  {
    const std::lock_guard lock(mutex_);
    if (stopped_) return;
    queues_[static_cast<size_t>(urgency)].push_back(std::move(task));
    if (threads_.size() < std::min<size_t>(most_, running() + startable())) {
      try {
        add_thread();
      } catch (const Error&) {
        // The task waits for one of the existing threads.
      }
    }
  }
  woken_.notify_one();
}

bool Workers::is_idle() const {
  const std::lock_guard lock(mutex_);
  return task_count() == 0;
}

void Workers::set_spare_threads(unsigned count) {
  const std::lock_guard lock(mutex_);
  if (std::exchange(most_spare_, count) < count) woken_.notify_all();
}

void Workers::set_paused(bool paused) {
  const std::lock_guard lock(mutex_);
  paused_ = paused;
  if (!paused) woken_.notify_all();
}

void Workers::stop() {
  decltype(queues_) dropped;
  const std::lock_guard lock(mutex_);
  stopped_ = true;
  dropped.swap(queues_);
  woken_.notify_all();
}

bool Workers::wait_until_idle(Moment deadline) {
  std::unique_lock lock(mutex_);
  return idled_.wait_until(lock, deadline, [&] { return task_count() == 0; });
}

void Workers::join() {
  stop();
  threads_.clear();
}

void Workers::run() {
  std::unique_lock lock(mutex_);
  while (true) {
    woken_.wait(lock, [&] { return stopped_ || startable() > 0; });
    if (stopped_) return;
    const size_t urgency = !queues_[0].empty() ? 0 : !queues_[1].empty() ? 1 : 2;
    Task task = std::move(queues_[urgency].front());
    queues_[urgency].pop_front();
    ++running_[urgency];
    lock.unlock();
    try {
      task();
    } catch (const std::exception& error) {
      // A dead daemon would take its readers down.
      logger().error("{}", describe(error));
    }
    task = nullptr;
    lock.lock();
    --running_[urgency];
    idled_.notify_all();
    // A task that was over its share may start now, while this thread takes a more urgent one.
    if (urgency > 0 && startable() > 1) woken_.notify_one();
  }
}

}  // namespace graftfs
