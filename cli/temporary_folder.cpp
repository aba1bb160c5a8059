#include "cli/temporary_folder.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>

#include "base/threads.h"
#include "fs/fuse/kernel_mount.h"

namespace graftfs {
namespace {

bool is_private_folder(const Path& folder) {
  struct stat status {};
  return ::lstat(folder.c_str(), &status) == 0 && S_ISDIR(status.st_mode) &&
         status.st_uid == ::geteuid();
}

// Links are removed, and never followed.
void remove_read_only(const Path& folder) {
  ::chmod(folder.c_str(), 0700);
  for (const auto& entry : std::filesystem::recursive_directory_iterator(folder))
    if (!entry.is_symlink() && entry.is_directory()) ::chmod(entry.path().c_str(), 0700);
  std::filesystem::remove_all(folder);
}

[[noreturn]] void sweep_after(const File& lifeline, const Path& folder) {
  ::prctl(PR_SET_NAME, "graftfs-sweeper");
  // What ends the command's process group or service must leave this process a moment more.
  ::setsid();
  for (const int signal : {SIGTERM, SIGINT, SIGHUP, SIGQUIT}) std::signal(signal, SIG_IGN);
  for (char byte = 0; ::read(lifeline.fd(), &byte, 1) < 0 && errno == EINTR;) continue;
  try {
    detach_own_mount(folder);
    // Once the folder is gone, its name may be anybody's.
    if (::rmdir(folder.c_str()) != 0 && errno == ENOTEMPTY && is_private_folder(folder))
      remove_read_only(folder);
  } catch (const std::exception&) {
    ::_exit(1);
  }
  ::_exit(0);
}

}  // namespace

TemporaryFolder::TemporaryFolder() {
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

TemporaryFolder::~TemporaryFolder() {
  ::rmdir(path_.c_str());
  lifeline_ = File();
  ::waitpid(sweeper_, nullptr, 0);
}

void TemporaryFolder::create() const {
  if (::mkdir(path_.c_str(), 0700) != 0) fail_errno(path_, "create");
}

}  // namespace graftfs
