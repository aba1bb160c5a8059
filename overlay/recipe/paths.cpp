#include "overlay/recipe/paths.h"

#include <re2/re2.h>

#include <cstdlib>

#include "base/file.h"

namespace graftfs {
namespace {

std::string variable_value(const Node& where, const std::string& name) {
  const char* value = std::getenv(name.c_str());
  if (value == nullptr || *value == '\0') where.refuse("the variable {} is not set", name);
  return value;
}

}  // namespace

std::string expand_variables(const Node& where, std::string_view text) {
  std::string expanded;
  if (text == "~" || text.starts_with("~/")) {
    expanded = variable_value(where, "HOME");
    text.remove_prefix(1);
  }
  for (size_t open = 0; (open = text.find("${")) != std::string_view::npos;) {
    const size_t close = text.find('}', open);
    if (close == std::string_view::npos) where.refuse("'${{' is never closed in '{}'", text);
    expanded += text.substr(0, open);
    expanded += variable_value(where, std::string(text.substr(open + 2, close - open - 2)));
    text.remove_prefix(close + 1);
  }
  expanded += text;
  if (expanded.empty() || expanded.find('\0') != std::string::npos)
    where.refuse("'{}' is not a path", expanded);
  return expanded;
}

std::string without_secrets(std::string url) {
  RE2::Replace(&url, "://[^/]*@", "://");
  return url.substr(0, url.find('?'));
}

std::string local_path(const Node& where, std::string_view text) {
  std::string path = expand_variables(where, text);
  if (is_url(path))
    where.refuse("{}: this must be a local file, not a URL; download it", without_secrets(path));
  return path;
}

}  // namespace graftfs
