#include "base/threads.h"

#include <pthread.h>
#include <spdlog/spdlog.h>

#include <condition_variable>
#include <utility>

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

// One costly run, which had something to do, does not delay the next.
void Pace::run(const std::function<void()>& task) {
  constexpr int kPausePerCost = 200;
  const auto used = [] {
    timespec time{};
    ::clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
  };
  hurry();
  const auto before = used();
  task();
  const auto cost = used() - before;
  const auto pause = kPausePerCost * std::min(cost, std::exchange(last_cost_, cost));
  due_ = std::chrono::steady_clock::now() + std::max<std::chrono::nanoseconds>(least_pause_, pause);
}

}  // namespace graftfs
