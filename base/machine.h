#pragma once

#include "base/file.h"

namespace graftfs {

// What this process may use, which in a container is far less than the host has.
struct Machine {
  unsigned cores;
  uint64_t memory;

  // By its affinity, its limit on address space and its cgroups. Read once.
  static const Machine& own();
  // Lowered to the limits of the cgroups, v1 or v2, that `root`/proc/self/cgroup names, and of all
  // above them.
  Machine within_cgroups(const Path& root) const;
};

}  // namespace graftfs
