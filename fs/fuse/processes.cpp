#include "fs/fuse/processes.h"

#include <fmt/core.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include <csignal>
#include <fstream>
#include <sstream>

namespace graftfs {
namespace {

uint64_t status_field(pid_t thread, std::string_view name, int base) {
  std::ifstream status(fmt::format("/proc/{}/status", thread));
  for (std::string line; std::getline(status, line);)
    if (line.starts_with(name)) return std::stoull(line.substr(name.size()), nullptr, base);
  return 0;
}

}  // namespace

pid_t process_of(pid_t thread) { return static_cast<pid_t>(status_field(thread, "Tgid:", 10)); }

// The kernel turns any fatal signal into a pending SIGKILL for every thread.
bool is_being_killed(pid_t thread) {
  return (status_field(thread, "SigPnd:", 16) >> (SIGKILL - 1) & 1) != 0;
}

bool maps_file(pid_t process, dev_t device, const std::function<bool(uint64_t)>& matches) {
  const std::string wanted = fmt::format("{:02x}:{:02x}", major(device), minor(device));
  std::ifstream maps(fmt::format("/proc/{}/maps", process));
  for (std::string line; std::getline(maps, line);) {
    std::string skipped, mapped_device;
    uint64_t inode = 0;
    std::istringstream(line) >> skipped >> skipped >> skipped >> mapped_device >> inode;
    if (mapped_device == wanted && matches(inode)) return true;
  }
  return false;
}

uint64_t own_pid_namespace() {
  struct stat status {};
  ::stat("/proc/self/ns/pid", &status);
  return status.st_ino;
}

}  // namespace graftfs
