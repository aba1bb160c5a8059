#include "overlay/source/sources.h"

#include <cstdlib>

#include "overlay/source/local_folder.h"

namespace graftfs {
namespace {

std::string variable_value(const Node& where, const std::string& name) {
  const char* value = std::getenv(name.c_str());
  if (value == nullptr || *value == '\0') where.refuse("the variable {} is not set", name);
  return value;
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

}  // namespace

Sources::Sources(SourceOptions options, Path base)
    : options_(std::move(options)), base_(std::move(base)) {}

FolderPtr Sources::open(const Node& source) {
  if (!source.is_map()) return open_location(source);
  source.allow_keys({"path"});
  return open_location(source.at("path"));
}

Path Sources::resolve_path(const Node& where, std::string_view path) const {
  return base_ / expand_variables(where, path);
}

std::string Sources::read_input(const Node& where, const Path& path) {
  try {
    add_input(where, std::filesystem::weakly_canonical(path));
    return read_file(path, kMaxJsonBytes);
  } catch (const RecipeError&) {
    throw;
  } catch (const std::exception& error) {
    where.refuse("{}", error.what());
  }
}

FolderPtr Sources::open_location(const Node& location) {
  const std::string text = expand_variables(location, location.text());
  const Path path = base_ / text;
  std::error_code error;
  const Path real = std::filesystem::canonical(path, error);
  if (error) location.refuse("{}: {}", path.lexically_normal().native(), error.message());
  FolderPtr& folder = by_location_[real];
  if (!folder) {
    add_input(location, real);
    std::string label = Path(text).lexically_normal();
    if (label.size() > 1 && label.ends_with('/')) label.pop_back();
    folder =
        open_local_folder(path, label, {options_.destination, options_.confine_links}, warnings_);
    folders_.push_back(folder);
  }
  return folder;
}

void Sources::add_input(const Node& where, const Path& canonical) {
  if (!options_.destination.empty() && is_within(canonical, options_.destination)) {
    where.refuse("the input {} lies under the mount point or export folder {}", canonical.native(),
                 options_.destination.native());
  }
  inputs_.push_back(canonical);
}

}  // namespace graftfs
