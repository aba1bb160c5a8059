#pragma once

#include <atomic>
#include <chrono>
#include <deque>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

namespace graftfs {

// What has happened to a view's files. Thread-safe.
class ReadStats {
 public:
  struct Failure {
    int64_t time;  // Seconds since 1970.
    std::string message;
  };

  // Logs the message unless it is among the last few, since the kernel retries page by page.
  void record_error(const std::string& message);
  std::vector<Failure> last_errors() const;
  bool has_failed_within(std::chrono::milliseconds period) const;

  // The preload library could not use a file, which only makes the reader slower.
  void record_refusal(std::string message);
  std::string last_refusal() const;

  std::atomic<uint64_t> bytes_served = 0;  // By the daemon; passthrough reads never reach it.
  std::atomic<uint64_t> bytes_computed = 0, chunks_computed = 0;
  std::atomic<uint64_t> opens = 0, passthrough_opens = 0, errors = 0;
  std::atomic<uint64_t> shared_mapped_bytes = 0, shared_read_bytes = 0, refusals = 0;

 private:
  mutable std::mutex mutex_;
  std::deque<Failure> last_errors_;
  std::string last_refusal_;
  std::optional<std::chrono::steady_clock::time_point> last_failure_;
};

}  // namespace graftfs
