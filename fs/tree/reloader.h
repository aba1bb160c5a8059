#pragma once

#include <condition_variable>
#include <thread>

#include "fs/tree/status.h"

namespace graftfs {

// Plans again on request, on a thread of its own, since that may hash or download.
class Reloader {
 public:
  // `reload` throws to refuse.
  explicit Reloader(std::function<void()> reload);

  // The request is done once ReloadState::finished reaches the number returned.
  uint64_t request();
  ReloadState state() const;

 private:
  void run(const std::stop_token& stop);

  std::function<void()> reload_;
  mutable std::mutex mutex_;
  std::condition_variable_any woken_;
  ReloadState state_;
  std::jthread thread_;
};

}  // namespace graftfs
