#include "fs/fuse/processes.h"

#include <fmt/core.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <sstream>

namespace graftfs {
namespace {

using Matches = std::function<bool(uint64_t)>;

bool maps_file(const std::filesystem::path& process, std::string_view device,
               const Matches& matches) {
  std::ifstream maps(process / "maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.find(device) == std::string::npos) continue;
    std::string skipped, mapped_device;
    uint64_t inode = 0;
    std::istringstream(line) >> skipped >> skipped >> skipped >> mapped_device >> inode;
    if (mapped_device == device && matches(inode)) return true;
  }
  return false;
}

}  // namespace

// The kernel turns any fatal signal into a pending SIGKILL for every thread.
bool is_being_killed(pid_t thread) {
  constexpr std::string_view kField = "SigPnd:";
  std::ifstream status(fmt::format("/proc/{}/status", thread));
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(kField))
      return (std::stoull(line.substr(kField.size()), nullptr, 16) >> (SIGKILL - 1) & 1) != 0;
  }
  return false;
}

// Not only those that opened a file, since a mapping passes to children.
bool is_file_mapped(dev_t device, const Matches& matches) {
  const std::string listed = fmt::format("{:02x}:{:02x}", major(device), minor(device));
  for (const auto& entry : std::filesystem::directory_iterator("/proc")) {
    if (std::isdigit(entry.path().filename().native().front()) != 0 &&
        maps_file(entry.path(), listed, matches))
      return true;
  }
  return false;
}

uint64_t own_pid_namespace() {
  struct stat status {};
  ::stat("/proc/self/ns/pid", &status);
  return status.st_ino;
}

}  // namespace graftfs
