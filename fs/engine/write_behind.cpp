#include "fs/engine/write_behind.h"

#include <spdlog/spdlog.h>

namespace graftfs {

// Needs `mutex_`.
void WriteBehind::enter(State state) {
  state_ = state;
  entered_ = Moment::clock::now();
  compute_.set_paused(state == State::Pausing);
}

bool WriteBehind::submit(const void* file, Write write) {
  const std::lock_guard lock(mutex_);
  if (state_ == State::PuttingOff && write.redo) {
    put_off_.push_back({write.bytes, nullptr, std::move(write.redo)});
    return false;
  }
  backlog_bytes_ += write.bytes;
  const auto [queue, is_new] = backlog_.try_emplace(file);
  queue->second.push_back(std::move(write));
  if (is_new) writers_.submit(Urgency::Demand, [this, file] { drain(file); });
  if (state_ == State::Flowing && backlog_bytes_ > kBacklogBytes) enter(State::Pausing);
  return true;
}

void WriteBehind::drain(const void* file) {
  for (bool has_more = true; has_more;) {
    Write write;  // Freed after the lock is released.
    std::unique_lock lock(mutex_);
    std::deque<Write>& queue = backlog_.at(file);
    write = std::move(queue.front());
    lock.unlock();
    try {
      write.run();
    } catch (const std::exception& error) {
      spdlog::warn("{}", error.what());
    }
    lock.lock();
    queue.pop_front();
    has_more = !queue.empty();
    if (!has_more) backlog_.erase(file);
    backlog_bytes_ -= write.bytes;
    if (state_ != State::Flowing &&
        backlog_bytes_ <= (state_ == State::Pausing ? kBacklogBytes / 2 : 0))
      enter(State::Flowing);
  }
}

void WriteBehind::tick(Moment now) {
  std::vector<Workers::Task> resumed;
  {
    const std::lock_guard lock(mutex_);
    if (state_ == State::Pausing && now - entered_ >= kLongestPause) enter(State::PuttingOff);
    if (!backlog_.empty() || !compute_.is_idle()) return;
    for (uint64_t bytes = 0; !put_off_.empty() && bytes < kBacklogBytes; put_off_.pop_front()) {
      bytes += put_off_.front().bytes;
      resumed.push_back(std::move(put_off_.front().redo));
    }
  }
  for (const Workers::Task& redo : resumed) redo();
}

}  // namespace graftfs
