#include "fs/engine/read_stats.h"

#include <algorithm>
#include <ctime>

#include "base/log.h"

namespace graftfs {

void ReadStats::record_error(const std::string& message) {
  constexpr size_t kKept = 10;
  constexpr int64_t kQuietSeconds = 60;
  ++errors;
  const int64_t now = std::time(nullptr);
  {
    const std::lock_guard lock(mutex_);
    last_failure_ = std::chrono::steady_clock::now();
    const auto same = std::ranges::find(last_errors_, message, &Failure::message);
    if (same != last_errors_.end()) {
      if (now - same->time < kQuietSeconds) return;
      last_errors_.erase(same);
    }
    last_errors_.push_back({now, message});
    if (last_errors_.size() > kKept) last_errors_.pop_front();
  }
  logger().error("{}", message);
}

void ReadStats::record_refusal(std::string message) {
  ++refusals;
  const std::lock_guard lock(mutex_);
  last_refusal_ = std::move(message);
}

std::string ReadStats::last_refusal() const {
  const std::lock_guard lock(mutex_);
  return last_refusal_;
}

bool ReadStats::has_failed_within(std::chrono::milliseconds period) const {
  const std::lock_guard lock(mutex_);
  return last_failure_ && std::chrono::steady_clock::now() - *last_failure_ < period;
}

std::vector<ReadStats::Failure> ReadStats::last_errors() const {
  const std::lock_guard lock(mutex_);
  return {last_errors_.begin(), last_errors_.end()};
}

}  // namespace graftfs
