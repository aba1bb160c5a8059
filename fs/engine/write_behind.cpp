#include "fs/engine/write_behind.h"

#include <algorithm>
#include <utility>

#include "base/log.h"
#include "base/parallel.h"
#include "base/threads.h"

namespace graftfs {

bool WriteBehind::submit(const void* file, Write write) {
  const std::lock_guard lock(mutex_);
  if (write.redo && backlog_bytes_ > 0 && backlog_bytes_ + write.bytes > budget_.backlog_bytes) {
    put_off_.push_back({write.bytes, nullptr, std::move(write.redo)});
    last_put_off_ = Moment::clock::now();
    return false;
  }
  backlog_bytes_ += write.bytes;
  FileBacklog& own = backlog_[file];
  own.waiting.push_back(std::move(write));
  if (own.drainers < budget_.writers_per_shard) {
    ++own.drainers;
    writers_.submit(Urgency::Demand, [this, file] { drain(file); });
  }
  return true;
}

void WriteBehind::drain(const void* file) {
  std::unique_lock lock(mutex_);
  FileBacklog& own = backlog_.at(file);
  while (!own.waiting.empty()) {
    Write write = std::move(own.waiting.front());
    own.waiting.pop_front();
    lock.unlock();
    try {
      write.run();
    } catch (const std::exception& error) {
      logger().warn("{}", describe(error));
    }
    const uint64_t bytes = std::exchange(write, {}).bytes;
    lock.lock();
    backlog_bytes_ -= bytes;
    progressed_.notify_all();
  }
  if (--own.drainers == 0) backlog_.erase(file);
}

// Resumes only as many writes as the backlog has room for, so that none is put off again. It
// releases the lock.
void WriteBehind::resume(std::unique_lock<std::mutex>& lock) {
  std::vector<Redo> resumed;
  for (uint64_t bytes = backlog_bytes_; !put_off_.empty(); put_off_.pop_front()) {
    if (bytes > 0 && bytes + put_off_.front().bytes > budget_.backlog_bytes) break;
    bytes += put_off_.front().bytes;
    resumed.push_back(std::move(put_off_.front().redo));
  }
  redoing_ += resumed.size();
  lock.unlock();
  for (const Redo& redo : resumed) {
    redo([this] {
      const std::lock_guard relock(mutex_);
      --redoing_;
      progressed_.notify_all();
    });
  }
}

void WriteBehind::tick(Moment now) {
  std::unique_lock lock(mutex_);
  if (redoing_ == 0 && now - last_put_off_ >= kQuietTime && compute_.is_idle()) resume(lock);
}

void WriteBehind::catch_up(Moment deadline) {
  constexpr auto kLongestStall = std::chrono::seconds(2);
  for (bool is_moving = true; is_moving && Moment::clock::now() < deadline;) {
    std::unique_lock lock(mutex_);
    if (put_off_.empty() && redoing_ == 0) return;
    if (redoing_ == 0 && backlog_bytes_ == 0)
      resume(lock);
    else
      is_moving = progressed_.wait_for(lock, kLongestStall) == std::cv_status::no_timeout;
  }
}

Janitor::Janitor(unsigned threads)
    : threads_(threads),
      thread_(start_thread("graftfs-janitor", [this](const std::stop_token& stop) { run(stop); })) {
}

bool Janitor::finish(std::chrono::steady_clock::time_point deadline) {
  thread_.request_stop();
  std::unique_lock lock(mutex_);
  const auto is_speculative = [](const auto& shard) { return shard->is_speculative(); };
  woken_.wait_until(lock, deadline, [&] {
    return has_ended_ || (!in_hand_.empty() && std::ranges::all_of(in_hand_, is_speculative) &&
                          std::ranges::all_of(watched_, is_speculative));
  });
  return has_ended_;
}

void Janitor::watch(const std::shared_ptr<CachedShard>& shard) {
  const std::lock_guard lock(mutex_);
  if (watched_.insert(shard).second) woken_.notify_all();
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
      for (const auto& shard : shards)
        if (!closing || !shard->is_speculative()) in_hand_.insert(shard.get());
    }
    parallel_for(shards.size(), threads_, [&](size_t i) {
      CachedShard& shard = *shards[i];
      const unsigned threads = shard.is_speculative() ? ceil_div(threads_, 2) : threads_;
      try {
        if (!(closing && shard.is_speculative()) && shard.publish_or_release(closing, threads))
          watch(shards[i]);
      } catch (const std::exception& error) {
        logger().warn("{}", describe(error));
      }
      const std::lock_guard lock(mutex_);
      in_hand_.erase(&shard);
      woken_.notify_all();
    });
  }
  const std::lock_guard lock(mutex_);
  has_ended_ = true;
  woken_.notify_all();
}

}  // namespace graftfs
