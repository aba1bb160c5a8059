#include "fs/read/workers.h"

#include <pthread.h>
#include <spdlog/spdlog.h>

namespace graftfs {

Workers::Workers(unsigned threads, const char* name) {
  for (unsigned i = 0; i < threads; ++i) {
    threads_.emplace_back([this, name] {
      ::pthread_setname_np(::pthread_self(), name);
      run();
    });
  }
}

void Workers::submit(Urgency urgency, std::function<void()> task) {
  {
    const std::lock_guard lock(mutex_);
    if (stopped_) return;
    queues_[static_cast<size_t>(urgency)].push_back(std::move(task));
  }
  woken_.notify_one();
}

void Workers::stop() {
  decltype(queues_) dropped;
  {
    const std::lock_guard lock(mutex_);
    stopped_ = true;
    dropped.swap(queues_);
  }
  woken_.notify_all();
  threads_.clear();
}

void Workers::run() {
  while (true) {
    std::function<void()> task;
    {
      std::unique_lock lock(mutex_);
      woken_.wait(lock, [&] { return stopped_ || !queues_[0].empty() || !queues_[1].empty(); });
      if (stopped_) return;
      auto& queue = queues_[queues_[0].empty() ? 1 : 0];
      task = std::move(queue.front());
      queue.pop_front();
    }
    try {
      task();
    } catch (const std::exception& error) {
      // A dead daemon would take its readers down.
      spdlog::error("{}", error.what());
    }
  }
}

}  // namespace graftfs
