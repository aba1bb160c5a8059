#include "fs/fuse/mount_table.h"

#include <sys/sysmacros.h>

#include <sstream>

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

}  // namespace

std::optional<MountEntry> find_mount(const Path& folder) {
  const std::string wanted = as_listed(folder);
  std::optional<MountEntry> found;
  std::istringstream table(read_file("/proc/self/mountinfo", 256 * kMiB));
  for (std::string line; std::getline(table, line);) {
    std::istringstream fields(line);
    std::string skipped, point, type;
    unsigned major = 0, minor = 0;
    char colon = 0;
    fields >> skipped >> skipped >> major >> colon >> minor >> skipped >> point;
    if (point != wanted) continue;
    while (fields >> skipped && skipped != "-") continue;
    fields >> type;
    found = {makedev(major, minor), type};
  }
  return found;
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
