#include "fs/engine/write_queue.h"

#include <utility>

#include "base/bytes.h"

namespace graftfs {

void WriteQueue::submit(uint64_t bytes, std::function<void()> write) {
  constexpr uint64_t kBacklogBytes = 8 * kMiB;
  std::unique_lock lock(mutex_);
  shrunk_.wait(lock, [&] { return !is_writing_ || backlog_bytes_ + bytes <= kBacklogBytes; });
  backlog_.push_back({bytes, std::move(write)});
  backlog_bytes_ += bytes;
  if (std::exchange(is_writing_, true)) return;

  std::exception_ptr failure;
  while (!backlog_.empty() && !failure) {
    const Write next = std::move(backlog_.front());
    backlog_.pop_front();
    lock.unlock();
    try {
      next.run();
    } catch (...) {
      failure = std::current_exception();
    }
    lock.lock();
    backlog_bytes_ -= next.bytes;
    shrunk_.notify_one();
  }
  is_writing_ = false;
  shrunk_.notify_all();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace graftfs
