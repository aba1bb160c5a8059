#include "base/mount_table.h"

#include <sys/sysmacros.h>
#include <unistd.h>

#include <algorithm>

#include "base/text.h"

namespace graftfs {
namespace {

// The table writes these characters in octal.
std::string as_listed(const Path& folder) {
  std::string listed;
  for (const char letter : folder.native()) {
    const bool escaped = std::string_view(" \t\n\\").find(letter) != std::string_view::npos;
    listed += escaped ? fmt::format("\\{:03o}", int{letter}) : std::string(1, letter);
  }
  return listed;
}

Path from_listed(std::string_view listed) {
  const std::vector<std::string_view> parts = split_at(listed, "\\");
  std::string path(parts.front());
  for (size_t i = 1; i < parts.size(); ++i) {
    path += static_cast<char>(std::stoi(std::string(parts[i].substr(0, 3)), nullptr, 8));
    path += parts[i].substr(3);
  }
  return path;
}

// Only a space parts the fields. Other white space, such as \r, may be part of a path.
void each_mount(const auto& visit) {
  const std::string table = read_file("/proc/self/mountinfo", 256 * kMiB);
  for (const std::string_view line : split_at(table, "\n")) {
    const std::vector<std::string_view> fields = split_at(line, " ");
    const auto dash = std::ranges::find(fields, "-");
    if (fields.end() - dash < 2 || dash - fields.begin() < 5) continue;
    const std::vector<std::string_view> device = split_at(fields[2], ":");
    visit(fields[4], MountEntry{makedev(parse_unsigned(device.front()).value(),
                                        parse_unsigned(device.back()).value()),
                                std::string(dash[1]), std::string(fields.back())});
  }
}

}  // namespace

std::optional<MountEntry> find_mount(const Path& folder) {
  const std::string wanted = as_listed(folder);
  std::optional<MountEntry> found;
  each_mount([&](std::string_view point, MountEntry entry) {
    if (point == wanted) found = std::move(entry);
  });
  return found;
}

std::optional<std::string> find_mount_below(const Path& folder) {
  const std::string wanted = as_listed(folder / "");
  std::optional<std::string> found;
  each_mount([&](std::string_view point, const MountEntry& /*entry*/) {
    if (point.starts_with(wanted) && point != wanted) found = point;
  });
  return found;
}

std::set<Path> own_mounts() {
  const std::string owner = fmt::format("user_id={}", ::getuid());
  std::set<Path> points;
  each_mount([&](std::string_view point, const MountEntry& entry) {
    if (entry.type == kMountType && std::ranges::count(split_at(entry.options, ","), owner) > 0)
      points.insert(from_listed(point));
  });
  return points;
}

Path resolve_mount_point(const Path& folder) {
  Path path = std::filesystem::absolute(folder);
  while (path.has_relative_path() && (!path.has_filename() || path.filename() == "."))
    path = path.parent_path();
  std::error_code error;
  Path beside = std::filesystem::canonical(path.parent_path(), error) / path.filename();
  if (!error && find_mount(beside)) return beside;
  Path resolved = std::filesystem::canonical(path, error);
  return error ? path.lexically_normal() : resolved;
}

}  // namespace graftfs
