#include "base/workers.h"

#include <spdlog/spdlog.h>

#include "base/bytes.h"
#include "base/error.h"
#include "base/threads.h"

namespace graftfs {

Workers::Workers(const char* name, unsigned least, unsigned most, Tasks tasks)
    : name_(name),
      most_(most),
      most_prefetching_(tasks == Tasks::Compute ? most : ceil_div(most, 2)) {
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
  return queues_[0].size() + std::min<size_t>(queues_[1].size(), most_prefetching_ - running_[1]);
}

void Workers::submit(Urgency urgency, Task task) {
  {
    const std::lock_guard lock(mutex_);
    if (stopped_) return;
    queues_[static_cast<size_t>(urgency)].push_back(std::move(task));
    if (threads_.size() < std::min<size_t>(most_, running_[0] + running_[1] + startable())) {
      try {
        add_thread();
      } catch (const Error&) {
        // The task waits for a thread that there is.
      }
    }
  }
  woken_.notify_one();
}

bool Workers::is_idle() const {
  const std::lock_guard lock(mutex_);
  return task_count() == 0;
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
    const size_t urgency = queues_[0].empty() ? 1 : 0;
    Task task = std::move(queues_[urgency].front());
    queues_[urgency].pop_front();
    ++running_[urgency];
    lock.unlock();
    try {
      task();
    } catch (const std::exception& error) {
      // A dead daemon would take its readers down.
      spdlog::error("{}", error.what());
    }
    task = nullptr;
    lock.lock();
    --running_[urgency];
    idled_.notify_all();
    // A prefetch that was over its share may start now, while this thread takes a demand.
    if (urgency == 1 && startable() > 1) woken_.notify_one();
  }
}

}  // namespace graftfs
