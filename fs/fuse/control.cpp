#include "fs/fuse/control.h"

#include <fcntl.h>
#include <sys/vfs.h>

#include <future>

#include "base/error.h"
#include "base/threads.h"
#include "fs/fuse/mount_table.h"
#include "overlay/source/file_names.h"

namespace graftfs {
namespace {

constexpr auto kAnswerTimeout = std::chrono::seconds(5);

// A stopped daemon would block the caller, so a thread that can be left behind asks.
template <typename Ask>
auto with_timeout(const Path& folder, Ask ask) {
  const auto task = std::make_shared<std::packaged_task<decltype(ask())()>>(std::move(ask));
  auto answer = task->get_future();
  start_thread("graftfs-ask", [task](const std::stop_token&) { (*task)(); }).detach();
  if (answer.wait_for(kAnswerTimeout) != std::future_status::ready)
    fail("{}: the daemon does not answer; `graftfs unmount --force` removes the mount",
         folder.native());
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

}  // namespace

void require_mount(const Path& folder) {
  const auto entry = find_mount(folder);
  if (!entry || entry->type != kMountType) fail("{}: no graftfs is mounted there", folder.native());
}

bool is_dead_mount(const Path& folder) {
  const auto entry = find_mount(folder);
  return entry && entry->type == kMountType && is_disconnected(folder);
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
  return with_timeout(folder, [folder] {
    const Path path = folder / kInspectionFolder / "status.json";
    if (::access(path.c_str(), F_OK) != 0 && (errno == ENOENT || errno == ENOTDIR))
      fail("{}: no graftfs is mounted there", folder.native());
    return parse_json(read_file(path, kMaxJsonBytes), path.native());
  });
}

}  // namespace graftfs
