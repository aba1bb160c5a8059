#include "fs/fuse/control.h"

#include <fcntl.h>
#include <sys/vfs.h>

#include <future>

#include "base/error.h"
#include "base/log.h"
#include "base/mount_table.h"
#include "base/threads.h"
#include "fs/fuse/kernel_mount.h"
#include "overlay/source/file_names.h"

namespace graftfs {
namespace {

// This is longer than the keeper takes to replace a server that has stopped answering.
constexpr auto kAnswerTimeout = std::chrono::seconds(8);

// A stopped daemon would block the caller, so a thread that can be left behind asks. One that has
// its answer is joined, since the caller may fork next.
template <typename Ask>
auto with_timeout(const Path& folder, Ask ask, std::chrono::seconds timeout = kAnswerTimeout) {
  const auto task = std::make_shared<std::packaged_task<decltype(ask())()>>(std::move(ask));
  auto answer = task->get_future();
  std::jthread asker = start_thread("graftfs-ask", [task](const std::stop_token&) { (*task)(); });
  if (answer.wait_for(timeout) != std::future_status::ready) {
    asker.detach();
    fail(
        "{}: the daemon does not answer; unless a new server is starting, `graftfs unmount "
        "--force` removes the mount",
        folder.native());
  }
  return answer.get();
}

// Unlike stat, statfs is never answered from the kernel's cache.
bool is_disconnected(const Path& folder) {
  return with_timeout(folder, [folder] {
    struct statfs facts {};
    return ::statfs(folder.c_str(), &facts) != 0 && (errno == ENOTCONN || errno == ECONNABORTED);
  });
}

void require_daemon(const Path& folder) {
  if (is_disconnected(folder))
    fail("{}: its daemon has died; `graftfs mount` or `graftfs unmount` clears the mount",
         folder.native());
}

Json status_within(const Path& folder, std::chrono::seconds timeout) {
  const auto read = [folder] {
    const Path path = folder / kInspectionFolder / "status.json";
    if (::access(path.c_str(), F_OK) != 0 && (errno == ENOENT || errno == ENOTDIR))
      fail("{}: no graftfs is mounted there", folder.native());
    return parse_json(read_file(path, kMaxJsonBytes), path.native());
  };
  return with_timeout(folder, read, timeout);
}

}  // namespace

void require_mount(const Path& folder) {
  const auto entry = find_mount(folder);
  if (!entry || entry->type != kMountType) fail("{}: no graftfs is mounted there", folder.native());
}

bool is_dead_mount(const Path& folder) {
  const auto entry = find_mount(folder);
  return entry && entry->type == kMountType && is_disconnected(folder);
}

void prepare_mount_point(const Path& folder) {
  while (is_dead_mount(folder)) {
    logger().info("{}: clearing a mount whose daemon has died", folder.native());
    unmount(folder, Unmounting::Detach);
  }
  if (const auto entry = find_mount(folder); entry && entry->type == kMountType)
    fail("{}: a graftfs is already mounted there; unmount or reload it", folder.native());
  struct stat status {};
  if (::stat(folder.c_str(), &status) != 0) {
    if (errno == ENOENT) fail("{}: no such folder; create the mount point first", folder.native());
    fail_errno(folder, "mount there");
  }
  if (!S_ISDIR(status.st_mode)) fail("{}: the mount point is not a folder", folder.native());
}

ControlAnswer command_daemon(const Path& folder, unsigned command) {
  require_mount(folder);
  require_daemon(folder);
  return with_timeout(folder, [folder, command] {
    ControlAnswer answer{};
    if (::ioctl(File(folder, O_RDONLY | O_DIRECTORY).fd(), command, &answer) != 0)
      fail_errno(folder, "command the daemon of");
    return answer;
  });
}

Json read_status(const Path& folder) {
  require_daemon(folder);
  return status_within(folder, kAnswerTimeout);
}

Json await_status(const Path& folder, const std::function<bool(const Json&)>& is_reached) {
  using std::chrono::milliseconds;
  std::chrono::seconds patience = longest_restart(MountOptions().recovery.count());
  for (auto pause = milliseconds(5);; pause = std::min(pause * 2, milliseconds(200))) {
    Json status = status_within(folder, patience);
    if (is_reached(status)) return status;
    patience = longest_restart(status.at("recovery").at("seconds"));
    std::this_thread::sleep_for(pause);
  }
}

}  // namespace graftfs
