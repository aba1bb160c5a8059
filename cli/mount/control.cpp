// The commands that give an order to a running mount.

#include <poll.h>
#include <sys/syscall.h>

#include <csignal>
#include <thread>

#include "base/log.h"
#include "base/mount_table.h"
#include "base/text.h"
#include "cli/commands.h"
#include "fs/fuse/control.h"
#include "fs/fuse/kernel_mount.h"
#include "fs/fuse/processes.h"

namespace graftfs {
namespace {

// Long enough for a view that was in use a moment ago to settle, with the default setting.
constexpr auto kSwapTimeout = std::chrono::seconds(4);

Json await_reload_state(const Path& folder, const std::function<bool(const Json&)>& is_reached) {
  return await_status(folder,
                      [&](const Json& status) { return is_reached(status["reload"]); })["reload"];
}

// Returns a pidfd, or nothing if the daemon is dead, stuck, another user's or in another container.
File find_daemon(const Path& folder) {
  try {
    const ControlAnswer answer = command_daemon(folder, kIdentifyCommand);
    if (answer.pid_namespace != own_pid_namespace()) return {};
    return File::adopt(static_cast<int>(::syscall(SYS_pidfd_open, answer.pid, 0)), "the daemon");
  } catch (const Error& error) {
    logger().debug("{}", error.what());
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

int run_reload(const Arguments& arguments) {
  const Path folder = resolve_mount_point(arguments.folder);
  const uint64_t request = command_daemon(folder, kReloadCommand).request;
  const Json planned =
      await_reload_state(folder, [&](const Json& state) { return state["finished"] >= request; });
  if (!planned["error"].is_null())
    fail("{} (the old views are still being served)", planned["error"].get<std::string>());
  const auto deadline = std::chrono::steady_clock::now() + kSwapTimeout;
  const Json pending = await_reload_state(folder, [&](const Json& state) {
    return state["pending"].empty() || std::chrono::steady_clock::now() > deadline;
  })["pending"];
  if (arguments.json) {
    print(dump_json({{"pending", pending}}));
    return kExitSuccess;
  }
  for (const Json& view : pending) {
    print(printable((folder / view.get<std::string>()).native()) +
          " is in use, and changes once it is idle.\n");
  }
  return kExitSuccess;
}

int run_restart(const Arguments& arguments) {
  const Path folder = resolve_mount_point(arguments.folder);
  const uint64_t request = command_daemon(folder, kRestartCommand).request;
  const auto asked = std::chrono::steady_clock::now();
  const Json status = await_status(folder, [&](const Json& now) {
    if (now["restart"]["finished"] >= request) return true;
    if (std::chrono::steady_clock::now() - asked > longest_restart(now["recovery"]["seconds"]))
      fail("{}: its keeper, process {}, does not answer; it may be stopped", folder.native(),
           now["pid"].dump());
    return false;
  });
  if (const Json& error = status["restart"]["error"]; !error.is_null())
    fail("{}: {} (the old program serves on)", folder.native(), error.get<std::string>());
  if (arguments.json)
    print(dump_json({{"version", status["version"]},
                     {"server_pid", status["server_pid"]},
                     {"restarts", status["restarts"]}}));
  return kExitSuccess;
}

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
