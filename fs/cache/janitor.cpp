#include "fs/cache/janitor.h"

#include <spdlog/spdlog.h>

#include "base/parallel.h"
#include "base/threads.h"

namespace graftfs {

Janitor::Janitor(unsigned threads)
    : threads_(threads),
      thread_(start_thread("graftfs-janitor", [this](const std::stop_token& stop) { run(stop); })) {
}

bool Janitor::finish(std::chrono::steady_clock::time_point deadline) {
  thread_.request_stop();
  std::unique_lock lock(mutex_);
  return woken_.wait_until(lock, deadline, [&] { return has_ended_; });
}

void Janitor::watch(const std::shared_ptr<CachedShard>& shard) {
  const std::lock_guard lock(mutex_);
  if (watched_.insert(shard).second) woken_.notify_one();
}

void Janitor::run(const std::stop_token& stop) {
  for (bool closing = false; !closing;) {
    std::vector<std::shared_ptr<CachedShard>> shards;
    {
      std::unique_lock lock(mutex_);
      woken_.wait(lock, stop, [&] { return !watched_.empty(); });
      woken_.wait_for(lock, stop, std::chrono::milliseconds(100), [] { return false; });
      closing = stop.stop_requested();
      shards.assign(watched_.begin(), watched_.end());
      watched_.clear();
    }
    parallel_for(shards.size(), threads_, [&](size_t i) {
      try {
        if (shards[i]->publish_or_release(closing, threads_)) watch(shards[i]);
      } catch (const std::exception& error) {
        spdlog::warn("{}", error.what());
      }
    });
  }
  const std::lock_guard lock(mutex_);
  has_ended_ = true;
  woken_.notify_all();
}

}  // namespace graftfs
