#include "cli/read_only_binds.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/vfs.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

namespace graftfs {
namespace {

bool write_setting(const char* path, std::string_view text) {
  const int fd = ::open(path, O_WRONLY | O_CLOEXEC);
  const bool is_written = fd >= 0 && ::write(fd, text.data(), text.size()) == std::ssize(text);
  ::close(fd);
  return is_written;
}

// A user namespace may not drop the flags that the mount had, which have the same bits in statfs.
bool remount_read_only(const char* path) {
  struct statfs facts {};
  return ::statfs(path, &facts) == 0 &&
         ::mount(nullptr, path, nullptr,
                 MS_REMOUNT | MS_BIND | MS_RDONLY |
                     (facts.f_flags & (MS_NOSUID | MS_NODEV | MS_NOEXEC)),
                 nullptr) == 0;
}

}  // namespace

// A child process tries it: it mounts over that folder, and binds a file that every host has.
bool ReadOnlyBinds::are_possible(const Path& any_folder) {
  ReadOnlyBinds trial(any_folder);
  const std::string bound = trial.folder_ / "trial";
  trial.entries_ = {{Entry::Kind::BoundFile, "/dev/null", bound}};
  std::signal(SIGCHLD, SIG_DFL);  // If it were ignored, no exit status could be had.
  const pid_t child = ::fork();
  if (child == 0) {
    struct statfs facts {};
    const bool is_bound = trial.enter() == 0 && ::statfs(bound.c_str(), &facts) == 0;
    ::_exit(is_bound && (facts.f_flags & MS_RDONLY) != 0 ? 0 : 1);
  }
  int status = -1;
  while (child > 0 && ::waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
  return status == 0;
}

ReadOnlyBinds::ReadOnlyBinds(const Path& folder)
    : folder_(std::filesystem::canonical(folder)),
      beneath_(folder, O_PATH | O_DIRECTORY),
      users_(fmt::format("{0} {0} 1", ::geteuid())),
      groups_(fmt::format("{0} {0} 1", ::getegid())) {}

ReadOnlyBinds::ReadOnlyBinds(const Path& folder, const std::map<std::string, const File*>& links)
    : ReadOnlyBinds(folder) {
  add_entries("", links);
}

// No bind can take the place of a link, so the folders that have links are made anew, in memory.
void ReadOnlyBinds::add_entries(const std::string& prefix,
                                const std::map<std::string, const File*>& links) {
  for (const auto& item : std::filesystem::directory_iterator(folder_ / prefix)) {
    const std::string name = prefix + item.path().filename().native();
    Entry& entry = entries_.emplace_back(
        Entry{Entry::Kind::BoundFile, fmt::format("/proc/self/fd/{}/{}", beneath_.fd(), name),
              item.path()});
    if (const auto link = links.find(name); link != links.end()) {
      entry.expected = link->second->status();
    } else if (item.is_directory()) {
      const auto below = links.lower_bound(name + '/');
      const bool has_links = below != links.end() && below->first.starts_with(name + '/');
      entry.kind = has_links ? Entry::Kind::Folder : Entry::Kind::BoundFolder;
      if (has_links) add_entries(name + '/', links);
    }
  }
}

// In a user namespace, root would lose its rights over the host, such as that to lock memory.
bool ReadOnlyBinds::enter_namespace() const {
  if (::unshare(CLONE_NEWNS) == 0) return true;
  return ::geteuid() != 0 && ::unshare(CLONE_NEWUSER | CLONE_NEWNS) == 0 &&
         write_setting("/proc/self/setgroups", "deny") &&
         write_setting("/proc/self/uid_map", users_) &&
         write_setting("/proc/self/gid_map", groups_);
}

bool ReadOnlyBinds::place(const Entry& entry) {
  const char* to = entry.to.c_str();
  if ((entry.kind == Entry::Kind::BoundFile ? ::mknod(to, S_IFREG | 0400, 0) : ::mkdir(to, 0500)) !=
      0)
    return false;
  if (entry.kind == Entry::Kind::Folder) return true;
  struct stat found {};
  if (::mount(entry.from.c_str(), to, nullptr, MS_BIND, nullptr) != 0 || !remount_read_only(to) ||
      ::stat(to, &found) != 0)
    return false;
  errno = ESTALE;
  return !entry.expected || found.st_ino == entry.expected->st_ino;
}

int ReadOnlyBinds::enter() const {
  const char* folder = folder_.c_str();
  // The host's later mounts still reach the command, but ours do not reach the host.
  if (!enter_namespace() || ::mount(nullptr, "/", nullptr, MS_REC | MS_SLAVE, nullptr) != 0)
    return errno;
  // Only what was opened in this namespace can be bound in it.
  const int beneath = ::open(folder, O_PATH | O_DIRECTORY | O_CLOEXEC);
  if (beneath < 0 || ::dup3(beneath, beneath_.fd(), O_CLOEXEC) < 0 ||
      ::mount("graftfs", folder, "tmpfs", MS_NOSUID | MS_NODEV, "mode=500") != 0)
    return errno;
  for (const Entry& entry : entries_)
    if (!place(entry)) return errno;
  return remount_read_only(folder) ? 0 : errno;
}

}  // namespace graftfs
