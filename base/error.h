#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <utility>

namespace graftfs {

// A refusal or failure, in one line for the user: where, the cause, and the way out.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace graftfs
