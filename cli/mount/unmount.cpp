#include <poll.h>
#include <spdlog/spdlog.h>
#include <sys/syscall.h>

#include <csignal>
#include <thread>

#include "base/mount_table.h"
#include "cli/commands.h"
#include "fs/fuse/control.h"
#include "fs/fuse/kernel_mount.h"
#include "fs/fuse/processes.h"

namespace graftfs {
namespace {

// A pidfd, or nothing if the daemon is dead, stuck, another user's or in another container.
File find_daemon(const Path& folder) {
  try {
    const ControlAnswer answer = command_daemon(folder, kIdentifyCommand);
    if (answer.pid_namespace != own_pid_namespace()) return {};
    return File::adopt(static_cast<int>(::syscall(SYS_pidfd_open, answer.pid, 0)), "the daemon");
  } catch (const Error& error) {
    spdlog::debug("{}", error.what());
    return {};
  }
}

// A reader that has just ended may not have let go of its files yet.
void unmount_when_idle(const Path& folder) {
  constexpr int kTries = 20;
  for (int tries = 0; tries < kTries; ++tries) {
    if (unmount(folder, Unmounting::IfIdle)) return;
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
  if (!is_dead_mount(folder))
    fail("{}: the mount is in use; close its files, or give --force", folder.native());
  unmount(folder, Unmounting::Detach);
}

bool wait_for_end(const File& daemon, std::chrono::milliseconds timeout) {
  pollfd ended{daemon.fd(), POLLIN};
  return ::poll(&ended, 1, static_cast<int>(timeout.count())) > 0;
}

}  // namespace

int run_unmount(const Arguments& arguments) {
  const Path folder = resolve_mount_point(arguments.folder);
  require_mount(folder);
  const File daemon = find_daemon(folder);
  if (arguments.force) {
    unmount(folder, Unmounting::Abort);
  } else {
    unmount_when_idle(folder);
  }
  if (!daemon) return kExitSuccess;
  // A bind mount or another mount namespace would keep it serving.
  ::syscall(SYS_pidfd_send_signal, daemon.fd(), SIGTERM, nullptr, 0);
  if (!wait_for_end(daemon, std::chrono::seconds(30)))
    fail("{}: unmounted, but its daemon has not ended; a disk may be stalled", folder.native());
  return kExitSuccess;
}

}  // namespace graftfs
