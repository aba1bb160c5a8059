#include "base/error.h"

#include <re2/re2.h>

#include <filesystem>

#include "base/json.h"
#include "base/log.h"

namespace graftfs {

std::string describe(const std::exception& error) {
  const std::string_view text = error.what();
  if (const auto* of_file = dynamic_cast<const std::filesystem::filesystem_error*>(&error)) {
    // Only a question about the working folder has no path.
    std::string place = of_file->path1().empty() ? "the working folder" : of_file->path1().native();
    if (!of_file->path2().empty()) place += " to " + of_file->path2().native();
    return fmt::format("{}: {}", place, of_file->code().message());
  }
  if (dynamic_cast<const Json::exception*>(&error) != nullptr) {
    std::string cause(text.substr(text.find("] ") + 2));
    // As in "cannot use at() with array".
    RE2::Replace(&cause, RE2("^cannot use .* with "), "a value has the wrong type, ");
    return cause;
  }
  if (dynamic_cast<const std::bad_alloc*>(&error) != nullptr) return "out of memory";
  if (dynamic_cast<const std::runtime_error*>(&error) != nullptr) return std::string(text);
  logger().debug("{}", text);
  return "graftfs has met a fault of its own; please report it, with what --log-level debug says";
}

}  // namespace graftfs
