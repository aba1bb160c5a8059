#include "cli/mount/temporary_mount_point.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>

#include "base/threads.h"
#include "fs/fuse/kernel_mount.h"
#include "fs/fuse/mount_table.h"

namespace graftfs {
namespace {

[[noreturn]] void sweep_after(const File& lifeline, const Path& folder) {
  ::prctl(PR_SET_NAME, "graftfs-sweeper");
  // What ends the command's process group or service must leave this process a moment more.
  ::setsid();
  for (const int signal : {SIGTERM, SIGINT, SIGHUP, SIGQUIT}) std::signal(signal, SIG_IGN);
  for (char byte = 0; ::read(lifeline.fd(), &byte, 1) < 0 && errno == EINTR;) continue;
  try {
    if (const auto entry = find_mount(folder); entry && entry->type == kMountType)
      unmount(folder, Unmounting::Detach);
  } catch (const std::exception&) {
    ::_exit(1);
  }
  ::rmdir(folder.c_str());
  ::_exit(0);
}

}  // namespace

TemporaryMountPoint::TemporaryMountPoint() {
  std::string name =
      std::filesystem::canonical(std::filesystem::temp_directory_path()) / "graftfs-XXXXXX";
  if (::mkdtemp(name.data()) == nullptr) fail_errno(name, "create");
  path_ = name;
  ::rmdir(path_.c_str());
  Pipe pipe;
  sweeper_ = ::fork();
  if (sweeper_ < 0) fail_to_start("a process", errno);
  if (sweeper_ == 0) {
    pipe.input = File();
    sweep_after(pipe.output, path_);
  }
  lifeline_ = std::move(pipe.input);
}

TemporaryMountPoint::~TemporaryMountPoint() {
  ::rmdir(path_.c_str());
  lifeline_ = File();
  ::waitpid(sweeper_, nullptr, 0);
}

void TemporaryMountPoint::create() const {
  if (::mkdir(path_.c_str(), 0700) != 0) fail_errno(path_, "create");
}

}  // namespace graftfs
