#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>

namespace graftfs {

// What to write in a recipe to get past an error or a warning. The message says it in words, and
// the planner works out from this how to say it with flags.
struct WayOut {
  enum class Kind : uint8_t { None, StepKey, FurtherStep, InPlaceOfFlag, ViewKey };

  Kind kind = Kind::None;
  std::string key = {}, value = {};
};

inline WayOut step_key(std::string key, std::string value = "...") {
  return {WayOut::Kind::StepKey, std::move(key), std::move(value)};
}

inline WayOut further_step(std::string step, std::string value) {
  return {WayOut::Kind::FurtherStep, std::move(step), std::move(value)};
}

inline WayOut view_key(std::string key) { return {WayOut::Kind::ViewKey, std::move(key)}; }

// A refusal or failure, in one line for the user: where, the cause, and the way out. A handler
// changes it in place and throws it again, so that it keeps its type.
class Error : public std::runtime_error {
 public:
  explicit Error(const std::string& message, WayOut way = {})
      : std::runtime_error(message), way_out(std::move(way)) {}

  void reword(const std::string& message) { runtime_error::operator=(runtime_error(message)); }

  // Does nothing once the error is located.
  void add_context(std::string_view context) {
    if (!is_located) reword(fmt::format("{}: {}", context, what()));
  }

  // Adds the last context, such as the line of a recipe.
  void locate(std::string_view place) {
    add_context(place);
    is_located = true;
  }

  WayOut way_out;
  bool is_located = false;
};

// An error whose message says from the start where it arose.
class LocatedError : public Error {
 public:
  explicit LocatedError(const std::string& message) : Error(message) { is_located = true; }
};

// Returns what to tell the user of any exception. Those of libraries speak in terms of C++.
std::string describe(const std::exception& error);

template <typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(fmt::format(format, std::forward<Args>(args)...));
}

template <typename... Args>
[[noreturn]] void fail(WayOut way_out, fmt::format_string<Args...> format, Args&&... args) {
  throw Error(fmt::format(format, std::forward<Args>(args)...), std::move(way_out));
}

// Runs `action`, and puts `context`, such as a tensor's name, in front of an error that it throws.
auto with_context(std::string_view context, const auto& action) {
  try {
    return action();
  } catch (Error& error) {
    error.add_context(context);
    throw;
  }
}

// The same for the place in a recipe, after which no more context is added.
auto with_place(std::string_view place, const auto& action) {
  try {
    return action();
  } catch (Error& error) {
    error.locate(place);
    throw;
  }
}

}  // namespace graftfs
