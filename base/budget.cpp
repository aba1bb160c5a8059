#include "base/budget.h"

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

constexpr uint64_t kMemoryPerThread = 128 * kMiB;

unsigned threads_for(const Machine& machine) {
  return std::clamp<uint64_t>(machine.memory / kMemoryPerThread, 1,
                              std::min(machine.cores, Budget::kMostThreads));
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

Budget::Budget(const Machine& given, unsigned compute_threads)
    : machine(given), threads(compute_threads) {
  // Gives `bytes` for each thread, counting at least two, but at most 1/`share` of the memory.
  const auto per_thread = [&](uint64_t bytes, uint64_t share) {
    return std::min(bytes * std::max(threads, 2U), std::max(bytes, machine.memory / share));
  };
  // Each arena takes 64 MiB of address space at once.
  arenas = std::clamp<uint64_t>(machine.memory / kGiB, 2, std::max(threads / 2, 2U));
  io_threads = std::clamp(threads, 16U, 64U);
  writers = std::clamp(threads / 2, 8U, 32U);
  writers_per_shard = std::clamp(threads / 8, 1U, 4U);
  shards_at_once = std::min(threads, std::clamp(threads / 4, 2U, 8U));
  advisers = std::clamp(threads / 4, 1U, 8U);

  congested_requests = std::clamp(threads * 24, 48U, 4096U);
  background_requests = std::max(4 * congested_requests, 1024U);

  unread_piece_bytes = per_thread(24 * kMiB, 16);
  read_piece_bytes = unread_piece_bytes / 3;
  // The rest is room for the scales of a tensor, which are read only after all its codes.
  prefetch_bytes = unread_piece_bytes / 3 * 2;
  page_in_bytes = std::min(per_thread(16 * kMiB, 64), 256 * kMiB);
  backlog_bytes = per_thread(16 * kMiB, 32);
  band_bytes = per_thread(24 * kMiB, 32);
  permute_input_bytes = std::min(machine.memory / 4, 8 * kGiB);
  largest_permute_input = permute_input_bytes / std::clamp(threads, 2U, 8U);
}

Budget::Budget(const Machine& given) : Budget(given, threads_for(given)) {}

const Budget& Budget::own() {
  static const Budget budget(Machine::own());
  return budget;
}

}  // namespace graftfs
