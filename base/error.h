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

// An error that already says where it arose, such as the line of a recipe.
class LocatedError : public Error {
 public:
  using Error::Error;
};

template <typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(fmt::format(format, std::forward<Args>(args)...));
}

// Runs `action`, and puts `context`, such as a tensor's name, in front of an error that it throws.
auto with_context(std::string_view context, const auto& action) {
  try {
    return action();
  } catch (const LocatedError&) {
    throw;
  } catch (const Error& error) {
    fail("{}: {}", context, error.what());
  }
}

}  // namespace graftfs
