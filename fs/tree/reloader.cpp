#include "fs/tree/reloader.h"

#include <spdlog/spdlog.h>

namespace graftfs {

Reloader::Reloader(std::function<void()> reload)
    : reload_(std::move(reload)), thread_([this](const std::stop_token& stop) { run(stop); }) {}

uint64_t Reloader::request() {
  const std::lock_guard lock(mutex_);
  woken_.notify_one();
  return ++state_.requested;
}

ReloadState Reloader::state() const {
  const std::lock_guard lock(mutex_);
  return state_;
}

void Reloader::run(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (woken_.wait(lock, stop, [&] { return state_.finished < state_.requested; }) &&
         !stop.stop_requested()) {
    const uint64_t request = state_.requested;
    lock.unlock();
    std::string error;
    try {
      reload_();
    } catch (const std::exception& failure) {
      error = failure.what();
      spdlog::error("reload refused, the old views serve on: {}", error);
    }
    lock.lock();
    state_.finished = request;
    state_.failures += error.empty() ? 0 : 1;
    state_.error = std::move(error);
  }
}

}  // namespace graftfs
