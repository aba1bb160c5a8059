#include "base/threads.h"

#include <pthread.h>
#include <spdlog/spdlog.h>

#include <condition_variable>

#include "base/error.h"

namespace graftfs {

void fail_to_start(std::string_view what, int code) {
  fail(
      "cannot start {}: {}; lower --threads, or raise the limit on processes (`ulimit -u`, "
      "TasksMax, pids.max) or on memory (`ulimit -v`)",
      what, std::generic_category().message(code));
}

std::jthread start_thread(const char* name, std::function<void(const std::stop_token&)> body) try {
  return std::jthread([name, body = std::move(body)](const std::stop_token& stop) {
    ::pthread_setname_np(::pthread_self(), name);
    body(stop);
  });
} catch (const std::system_error& error) {
  fail_to_start("a thread", error.code().value());
}

std::jthread keep_calling(const char* name, std::chrono::milliseconds pause,
                          std::function<void()> action) {
  return start_thread(name, [pause, action = std::move(action)](const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any never;
    while (!never.wait_for(lock, stop, pause, [&] { return stop.stop_requested(); })) {
      try {
        action();
      } catch (const std::exception& error) {
        spdlog::error("{}", error.what());
      }
    }
  });
}

}  // namespace graftfs
