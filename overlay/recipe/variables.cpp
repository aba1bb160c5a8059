#include "overlay/recipe/variables.h"

#include <re2/re2.h>

#include <cstdlib>

#include "base/file.h"
#include "base/text.h"

namespace graftfs {
namespace {

std::string variable_value(const Node& where, const std::string& name) {
  const char* value = std::getenv(name.c_str());
  if (value == nullptr || *value == '\0') where.refuse("the variable {} is not set", name);
  return value;
}

}  // namespace

const std::string& variable_name(const Node& name) {
  static const RE2 form(R"([A-Za-z_][\w-]*)");
  if (!RE2::FullMatch(name.text(), form))
    name.refuse("'{}' is not a name; use letters, digits, - and _", name.text());
  return name.text();
}

Variables parse_assignments(const std::vector<std::string>& assignments) {
  const std::string flag = "--set";
  Variables variables;
  for (const std::string& assignment : assignments) {
    const size_t equals = assignment.find('=');
    if (equals == std::string::npos || !is_utf8(assignment))
      fail("--set: expected NAME=VALUE but found '{}'", assignment);
    const std::string value = assignment.substr(equals + 1);
    // A pattern or path may be invalid YAML, so only a list, a map, quoted text or null is parsed.
    const bool is_yaml = value.find_first_of("[{\"'") == 0 || value == "null";
    variables.insert_or_assign(variable_name(Node::of_text(assignment.substr(0, equals), flag)),
                               is_yaml ? Node::parse(value, flag) : Node::of_plain(value, flag));
  }
  return variables;
}

void Expander::count(const Node& node) {
  constexpr uint64_t kMaxExpandedBytes = 256 * kMiB;
  node.each_scalar([&](const Node& scalar) { bytes_ += sizeof(Node) + scalar.text().size(); });
  if (bytes_ > kMaxExpandedBytes)
    node.refuse("with its variables, the recipe expands to over {} MiB", kMaxExpandedBytes / kMiB);
}

Node Expander::expand_scalar(const Node& scalar, const Variables& variables) {
  count(scalar);
  const std::string_view text = scalar.text();
  std::string expanded;
  size_t taken = 0;
  for (size_t close = text.find('}'), from = 0; close != text.npos; close = text.find('}', from)) {
    const size_t open = text.substr(from, close - from).rfind("${"), start = from + open;
    from = close + 1;
    if (open == text.npos) continue;
    const auto variable = variables.find(text.substr(start + 2, close - start - 2));
    if (variable == variables.end()) continue;
    const auto& [name, value] = *variable;
    used_.insert(name);
    count(value);
    if (start == 0 && from == text.size()) return value.placed_at(scalar);
    if (!value.is_scalar())
      scalar.refuse("${{{}}} is no single value, so it cannot stand inside '{}'", name, text);
    expanded.append(text.substr(taken, start - taken)).append(value.text());
    taken = from;
  }
  return taken == 0 ? scalar : scalar.with_text(expanded.append(text.substr(taken)));
}

Node Expander::expand(const Node& node, const Variables& variables) {
  if (variables.empty()) return node;
  return node.with_scalars([&](const Node& scalar) { return expand_scalar(scalar, variables); });
}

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
