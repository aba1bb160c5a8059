#include "base/parallel.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <thread>
#include <vector>

namespace graftfs {

void parallel_for(size_t count, unsigned threads, const std::function<void(size_t)>& body) {
  std::atomic<size_t> next = 0;
  std::mutex mutex;
  size_t failed_at = count;
  std::exception_ptr failure;
  const auto work = [&] {
    for (size_t index = next++; index < count; index = next++) {
      try {
        body(index);
      } catch (...) {
        next = count;
        const std::lock_guard lock(mutex);
        if (index > failed_at) return;
        failed_at = index;
        failure = std::current_exception();
      }
    }
  };
  {
    std::vector<std::jthread> others;
    try {
      while (others.size() + 1 < std::min<size_t>(threads, count)) others.emplace_back(work);
    } catch (const std::system_error&) {
      // The threads that did start share all the work.
    }
    work();
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace graftfs
