#include "fs/fuse/kernel_mount.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/mount.h>
#include <sys/socket.h>
#include <sys/sysmacros.h>
#include <sys/wait.h>

#include <array>
#include <cstring>

#include "base/error.h"
#include "base/log.h"
#include "base/mount_table.h"
#include "base/text.h"
#include "base/threads.h"
#include "fs/handover/message.h"

namespace graftfs {
namespace {

constexpr const char* kDevice = "/dev/fuse";
constexpr const char* kHelper = GRAFTFS_FUSERMOUNT;

constexpr const char* kContainerAdvice = "a container needs --device /dev/fuse --cap-add SYS_ADMIN";

std::string advice_for_device(int error) {
  struct stat status {};
  if (error == EACCES && ::stat(kDevice, &status) == 0 && ::access(kDevice, R_OK | W_OK) != 0)
    return fmt::format("its mode {:04o} shuts this user out, so ask root to run `chmod 666 {}`",
                       status.st_mode & 07777U, kDevice);
  if (error == ENOENT || error == ENODEV)
    return fmt::format("{}, and a host needs `modprobe fuse`", kContainerAdvice);
  return kContainerAdvice;
}

// A run of the setuid helper, which sends the open /dev/fuse over a socket.
class Helper {
 public:
  explicit Helper(std::vector<std::string> arguments) {
    auto [our_socket, its_socket] = socket_pair(SOCK_STREAM, kHelper);
    auto [our_errors, its_errors] = socket_pair(SOCK_STREAM, kHelper);
    socket = std::move(our_socket);
    errors_ = std::move(our_errors);
    arguments.insert(arguments.begin(), "fusermount3");
    const std::vector<char*> argv = pointers_to(arguments);
    constexpr int kSocketNumber = 3;
    std::string variable = fmt::format("_FUSE_COMMFD={}", kSocketNumber);
    const std::array<char*, 2> environment{variable.data(), nullptr};
    posix_spawn_file_actions_t actions;
    ::posix_spawn_file_actions_init(&actions);
    // With auto_unmount it outlives the command, whose output it must not hold open.
    ::posix_spawn_file_actions_adddup2(&actions, its_errors.fd(), STDOUT_FILENO);
    ::posix_spawn_file_actions_adddup2(&actions, its_errors.fd(), STDERR_FILENO);
    ::posix_spawn_file_actions_adddup2(&actions, its_socket.fd(), kSocketNumber);
    start_error_ =
        ::posix_spawn(&pid_, kHelper, &actions, nullptr, argv.data(), environment.data());
    ::posix_spawn_file_actions_destroy(&actions);
  }

  // Waits for it, and returns what it said if it failed.
  std::optional<std::string> failure() const {
    if (start_error_ == EAGAIN || start_error_ == ENOMEM) fail_to_start(kHelper, start_error_);
    if (start_error_ != 0)
      return fmt::format("{}: {} (install the fuse3 package)", kHelper,
                         std::strerror(start_error_));
    std::array<char, 1024> said{};
    ::recv(errors_.fd(), said.data(), said.size() - 1, MSG_WAITALL);
    int status = 0;
    ::waitpid(pid_, &status, 0);
    if (status == 0) return std::nullopt;
    const std::string text = said.data();
    return text.substr(0, text.find('\n'));
  }

  File socket;

 private:
  File errors_;
  pid_t pid_ = 0;
  int start_error_;
};

std::string access_options(const MountOptions& options) {
  std::string list = std::string(options.admits_others() ? ",allow_other" : "") +
                     (options.default_permissions ? ",default_permissions" : "");
  // A kernel without SELinux would refuse them, so they are dropped there, as mount(8) does.
  if (::access("/sys/fs/selinux/enforce", F_OK) == 0)
    for (const std::string& label : options.selinux_labels) list += ',' + label;
  return list;
}

}  // namespace

KernelMount::KernelMount(Path folder, const MountOptions& options) : folder_(std::move(folder)) {
  if (options.auto_unmount || !mount_directly(options)) mount_through_helper(options);
  if (const auto entry = find_mount(folder_)) device_ = entry->device;
}

KernelMount::~KernelMount() {
  try {
    // Once a connection has ended, its device number may be another mount's.
    pollfd state{channel_.fd()};
    const bool ended = ::poll(&state, 1, 0) > 0 && (state.revents & POLLERR) != 0;
    const auto entry = find_mount(folder_);
    channel_ = File();
    if (!ended && entry && entry->device == device_)
      unmount(folder_, aborts_ ? Unmounting::Abort : Unmounting::Detach);
  } catch (const std::exception& error) {
    logger().warn("{}", describe(error));
  }
}

File open_fuse_device(const Path& folder) {
  const int fd = ::open(kDevice, O_RDWR | O_CLOEXEC);
  if (fd < 0) {
    const int error = errno;
    if (error == EMFILE || error == ENFILE) fail_errno(kDevice, "open");
    throw CannotMount(folder, fmt::format("{}: {}", kDevice, std::strerror(error)),
                      advice_for_device(error));
  }
  return File::adopt(fd, kDevice);
}

bool KernelMount::mount_directly(const MountOptions& options) {
  channel_ = open_fuse_device(folder_);
  const std::string data =
      fmt::format("fd={},rootmode={:o},user_id={},group_id={}{}", channel_.fd(), S_IFDIR,
                  ::getuid(), ::getgid(), access_options(options));
  const unsigned long flags = MS_RDONLY | MS_NOSUID | MS_NODEV | (options.noexec ? MS_NOEXEC : 0) |
                              (options.nosymfollow ? MS_NOSYMFOLLOW : 0);
  if (::mount(options.fsname.c_str(), folder_.c_str(), std::string(kMountType).c_str(), flags,
              data.c_str()) == 0)
    return true;
  if (errno != EPERM)
    throw CannotMount(folder_, std::strerror(errno),
                      "a security policy or the options may forbid it");
  return false;
}

void KernelMount::mount_through_helper(const MountOptions& options) {
  std::string list = "ro,nosuid,nodev,subtype=graftfs,fsname=";
  for (const char letter : options.fsname) {
    if (letter == ',' || letter == '\\') list += '\\';
    list += letter;
  }
  list += access_options(options) + (options.noexec ? ",noexec" : "") +
          (options.nosymfollow ? ",nosymfollow" : "") +
          (options.auto_unmount ? ",auto_unmount" : "");
  Helper helper({"-o", list, "--", folder_});
  std::array<std::byte, 1> unused{};
  channel_ = receive_with_file(helper.socket, unused, kDevice).file;
  if (!channel_)
    throw CannotMount(
        folder_, helper.failure().value_or("fusermount3 failed"),
        ::geteuid() == 0
            ? "root in a container needs --cap-add SYS_ADMIN"
            : "a user mounts through the setuid fusermount3, on a folder of their own");
  if (options.auto_unmount) {
    helper_socket_ = std::move(helper.socket);
  } else {
    helper.failure();
  }
}

bool set_readahead(dev_t device, uint64_t bytes) {
  try {
    File(fmt::format("/sys/class/bdi/{}:{}/read_ahead_kb", major(device), minor(device)), O_WRONLY)
        .write(0, bytes_of(std::to_string(bytes / kKiB)));
    return true;
  } catch (const Error&) {
    return false;
  }
}

bool unmount(const Path& folder, Unmounting how) {
  const int flags =
      (how == Unmounting::IfIdle ? 0 : MNT_DETACH) | (how == Unmounting::Abort ? MNT_FORCE : 0);
  if (::umount2(folder.c_str(), flags | UMOUNT_NOFOLLOW) == 0) return true;
  if (errno == EBUSY) return false;
  if (errno != EPERM && errno != EACCES) fail_errno(folder, "unmount");
  const auto failure = Helper({how == Unmounting::IfIdle ? "-u" : "-uz", "--", folder}).failure();
  if (failure && !failure->ends_with(std::strerror(EBUSY))) fail("{}", *failure);
  return !failure;
}

void detach_own_mount(const Path& folder) {
  if (const auto entry = find_mount(folder); entry && entry->type == kMountType)
    unmount(folder, Unmounting::Detach);
}

}  // namespace graftfs
