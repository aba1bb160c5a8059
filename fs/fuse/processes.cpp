#include "fs/fuse/processes.h"

#include <fmt/core.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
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

// The kernel turns any fatal signal into a pending SIGKILL for every thread.
bool is_being_killed(pid_t thread) {
  return (status_field(thread, "SigPnd:", 16) >> (SIGKILL - 1) & 1) != 0;
}

bool is_exiting(pid_t process) {
  constexpr unsigned kExiting = 4;  // The kernel's PF_EXITING.
  std::string line, skipped;
  std::getline(std::ifstream(fmt::format("/proc/{}/stat", process)), line);
  unsigned flags = 0;
  std::istringstream(line.substr(line.rfind(')') + 1)) >> skipped >> skipped >> skipped >>
      skipped >> skipped >> skipped >> flags;
  return (flags & kExiting) != 0;
}

pid_t process_of(pid_t thread) { return static_cast<pid_t>(status_field(thread, "Tgid:", 10)); }

bool is_running(pid_t process) { return status_field(process, "VmSize:", 10) != 0; }

std::set<uint64_t> mapped_inodes(pid_t process, dev_t device) {
  const std::string listed = fmt::format("{:02x}:{:02x}", major(device), minor(device));
  std::set<uint64_t> inodes;
  std::ifstream maps(fmt::format("/proc/{}/maps", process));
  for (std::string line; std::getline(maps, line);) {
    if (line.find(listed) == std::string::npos) continue;
    std::string skipped, mapped_device;
    uint64_t inode = 0;
    std::istringstream(line) >> skipped >> skipped >> skipped >> mapped_device >> inode;
    if (mapped_device == listed) inodes.insert(inode);
  }
  return inodes;
}

// Every process is searched, since children inherit a mapping without opening the file.
std::set<pid_t> processes_mapping(dev_t device, const std::set<uint64_t>& inodes) {
  const auto is_wanted = [&](uint64_t inode) { return inodes.contains(inode); };
  std::set<pid_t> found;
  for (const auto& entry : std::filesystem::directory_iterator("/proc")) {
    const std::string name = entry.path().filename();
    if (std::isdigit(name.front()) != 0 &&
        std::ranges::any_of(mapped_inodes(std::stoi(name), device), is_wanted))
      found.insert(std::stoi(name));
  }
  return found;
}

uint64_t own_pid_namespace() {
  struct stat status {};
  ::stat("/proc/self/ns/pid", &status);
  return status.st_ino;
}

}  // namespace graftfs
