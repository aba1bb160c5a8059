#include "preload/view_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cerrno>

namespace graftfs {
namespace {

// Our ioctl must never be sent to another kind of driver.
bool is_on_fuse(int fd) {
  struct statfs facts {};
  return ::fstatfs(fd, &facts) == 0 && facts.f_type == FUSE_SUPER_MAGIC;
}

}  // namespace

// This much costs one system call, which asks no server or daemon. A view's file never changes.
std::optional<OpenViewFile> OpenViewFile::of(int fd) {
  struct statx status {};
  // musl before 1.2.5 has no such function, and starts no program with a library that needs one.
  if (::syscall(__NR_statx, fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC,
                STATX_TYPE | STATX_INO | STATX_SIZE, &status) != 0 ||
      !S_ISREG(status.stx_mode) || status.stx_dev_major != 0 || status.stx_ino / kViewInodeBit != 1)
    return std::nullopt;
  return OpenViewFile{fd, status.stx_dev_minor, status.stx_ino, status.stx_size};
}

SharedRun OpenViewFile::find_run(const RunQuery& query) const {
  RunExchange exchange{.answer = {}};
  exchange.query = query;
  if (!is_on_fuse(fd) || ::ioctl(fd, kFindRunCommand, &exchange) != 0) return {size};
  const SharedRun& run = exchange.answer;
  const auto file_size = static_cast<uint64_t>(run.stamp.size);
  const bool is_sound = run.offset <= size && run.length <= size - run.offset &&
                        run.offset + run.length > query.offset && run.path.back() == '\0' &&
                        run.file_offset <= file_size && run.length <= file_size - run.file_offset &&
                        (run.length == 0 || (run.file_offset - run.offset) % query.alignment == 0);
  return is_sound ? run : SharedRun{size};
}

void OpenViewFile::report(uint64_t mapped_bytes, uint64_t read_bytes) const {
  const SharingReport message{mapped_bytes, read_bytes};
  ::ioctl(fd, kReportSharingCommand, &message);
}

void OpenViewFile::report_refusal(const SharedRun& run, int error) const {
  const SharingReport message{.error = error, .path = run.path};
  ::ioctl(fd, kReportSharingCommand, &message);
}

// Without O_NONBLOCK, a pipe in place of the file would hang here.
RunFile::RunFile(const SharedRun& run)
    : run_(run),
      fd_(::open(run.path.data(), O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY)),
      is_usable_(fd_ >= 0 && is_unchanged()) {}

RunFile::~RunFile() {
  if (fd_ >= 0) ::close(fd_);
}

bool RunFile::is_unchanged() const {
  struct stat status {};
  if (::fstat(fd_, &status) == 0 && FileStamp::of(status) == run_.stamp) return true;
  errno = ESTALE;
  return false;
}

}  // namespace graftfs
