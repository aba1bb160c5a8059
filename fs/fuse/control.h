#pragma once

// How commands reach a mount's daemon: by ioctl on the mount's root, so that there is no socket
// or pid file to go stale.

#include <sys/ioctl.h>

#include <chrono>
#include <functional>

#include "base/file.h"
#include "base/json.h"

namespace graftfs {

struct ControlAnswer {
  uint64_t pid, pid_namespace;  // They identify the keeper.
  uint64_t request;             // It is done once the status counts this many as finished.
};

inline constexpr unsigned kIdentifyCommand = _IOR('g', 1, ControlAnswer);
inline constexpr unsigned kReloadCommand = _IOR('g', 2, ControlAnswer);
inline constexpr unsigned kRestartCommand = _IOR('g', 16, ControlAnswer);

// Throws unless a graftfs is mounted on `folder`, which is canonical.
void require_mount(const Path& folder);
// Whether a graftfs is mounted there whose daemon has ended.
bool is_dead_mount(const Path& folder);
// Clears a dead mount from the folder, and throws unless it is then fit to mount on.
void prepare_mount_point(const Path& folder);

// Each throws if the daemon is dead or does not answer in time.
ControlAnswer command_daemon(const Path& folder, unsigned command);
// `folder` may also be that of one view.
Json read_status(const Path& folder);
// The keeper allows its recovery time for each of the trial, the old server's leaving, the new
// one's start, and the return to the old program.
inline std::chrono::seconds longest_restart(int64_t recovery_seconds) {
  return std::chrono::seconds(4 * recovery_seconds + 5);
}
// Polls the status until `is_reached`, and waits while a new server starts.
Json await_status(const Path& folder, const std::function<bool(const Json&)>& is_reached);

}  // namespace graftfs
