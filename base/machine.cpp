#include "base/machine.h"

#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>

namespace graftfs {
namespace {

// A limit that is not set reads as "max", as -1 or not at all, and so is 0 here.
std::array<uint64_t, 2> numbers_in(const Path& file) {
  int64_t first = 0, second = 0;
  std::ifstream(file) >> first >> second;
  return {static_cast<uint64_t>(std::max<int64_t>(first, 0)), static_cast<uint64_t>(second)};
}

void lower_to_cgroup(Machine& machine, const Path& group) {
  for (const char* name : {"memory.max", "memory.high", "memory.limit_in_bytes"})
    if (const uint64_t limit = numbers_in(group / name)[0]; limit != 0)
      machine.memory = std::min(machine.memory, limit);
  for (const auto& [quota, period] :
       {numbers_in(group / "cpu.max"),
        {numbers_in(group / "cpu.cfs_quota_us")[0], numbers_in(group / "cpu.cfs_period_us")[0]}}) {
    if (quota != 0 && period != 0)
      machine.cores = std::min<uint64_t>(machine.cores, ceil_div(quota, period));
  }
}

Machine without_cgroups() {
  std::array<cpu_set_t, 8> allowed{};
  ::sched_getaffinity(0, sizeof allowed, allowed.data());
  rlimit address_space{RLIM_INFINITY, RLIM_INFINITY};
  ::getrlimit(RLIMIT_AS, &address_space);
  return {static_cast<unsigned>(std::max(1, CPU_COUNT_S(sizeof allowed, allowed.data()))),
          std::min<uint64_t>(::sysconf(_SC_PHYS_PAGES) * ::getpagesize(), address_space.rlim_cur)};
}

}  // namespace

const Machine& Machine::own() {
  static const Machine machine = without_cgroups().within_cgroups("/");
  return machine;
}

Machine Machine::within_cgroups(const Path& root) const {
  Machine lowered = *this;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string number, controllers, group; std::getline(groups, number, ':') &&
                                               std::getline(groups, controllers, ':') &&
                                               std::getline(groups, group);) {
    if (!controllers.empty() && controllers != "memory" && controllers != "cpu" &&
        controllers != "cpu,cpuacct")
      continue;
    // A container may see its own cgroup at the top, and the folders of that name not at all.
    Path folder = root / "sys/fs/cgroup" / controllers;
    lower_to_cgroup(lowered, folder);
    for (const Path& part : Path(group).relative_path()) lower_to_cgroup(lowered, folder /= part);
  }
  return lowered;
}

}  // namespace graftfs
