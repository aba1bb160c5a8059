#pragma once

#include <chrono>
#include <functional>
#include <thread>

namespace graftfs {

// Throws that `what` cannot be started, with the limits that may be the cause.
[[noreturn]] void fail_to_start(std::string_view what, int code);

// `name` is what `top` shows, of at most 15 bytes.
std::jthread start_thread(const char* name, std::function<void(const std::stop_token&)> body);

// Calls `action` after every `pause`, until the thread is stopped. What it throws is logged.
std::jthread keep_calling(const char* name, std::chrono::milliseconds pause,
                          std::function<void()> action);

}  // namespace graftfs
