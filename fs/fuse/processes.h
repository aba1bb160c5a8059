#pragma once

// What /proc says of the processes that use a mount. One in another PID namespace has the id 0,
// and nothing is known of it.

#include <sys/types.h>

#include <cstdint>
#include <functional>

namespace graftfs {

bool is_being_killed(pid_t thread);
// Whether any process maps a file of `device` whose inode number passes `matches`.
bool is_file_mapped(dev_t device, const std::function<bool(uint64_t)>& matches);
// Identifies this process's PID namespace.
uint64_t own_pid_namespace();

}  // namespace graftfs
