#pragma once

// What /proc says of the processes that use a mount. One in another PID namespace has the id 0,
// and nothing is known of it.

#include <sys/types.h>

#include <cstdint>
#include <set>

namespace graftfs {

bool is_being_killed(pid_t thread);
// Whether its first thread has begun to exit.
bool is_exiting(pid_t process);
pid_t process_of(pid_t thread);
bool is_running(pid_t process);
// The inode numbers of the files of `device` that it maps.
std::set<uint64_t> mapped_inodes(pid_t process, dev_t device);
// The processes that map a file of `device` with one of these inode numbers.
std::set<pid_t> processes_mapping(dev_t device, const std::set<uint64_t>& inodes);
// Identifies this process's PID namespace.
uint64_t own_pid_namespace();

}  // namespace graftfs
