#include "overlay/source/local/read_lease.h"

#include <fcntl.h>

#include <cerrno>
#include <csignal>

namespace graftfs {

// Needs `mutex_`. The lease is held afterwards if there are no writers.
ReadLease::Writers ReadLease::take() {
  if (holders_ > 0) return ::fcntl(fd_, F_GETLEASE) == F_RDLCK ? Writers::None : Writers::Some;
  // A waiting writer is announced by a signal. The usual one kills; this one is ignored.
  if (::fcntl(fd_, F_SETSIG, SIGURG) == 0 && ::fcntl(fd_, F_SETLEASE, F_RDLCK) == 0)
    return Writers::None;
  return errno == EAGAIN ? Writers::Some : Writers::Unknown;
}

ReadLease::Writers ReadLease::writers() {
  const std::lock_guard lock(mutex_);
  const Writers found = take();
  if (found == Writers::None && holders_ == 0) ::fcntl(fd_, F_SETLEASE, F_UNLCK);
  return found;
}

bool ReadLease::has_other_users() {
  const std::lock_guard lock(mutex_);
  if (::fcntl(fd_, F_SETSIG, SIGURG) != 0 || ::fcntl(fd_, F_SETLEASE, F_WRLCK) != 0)
    return errno == EAGAIN;
  ::fcntl(fd_, F_SETLEASE, F_UNLCK);
  return false;
}

ReadLease::Hold ReadLease::hold() {
  {
    const std::lock_guard lock(mutex_);
    if (take() != Writers::None) return nullptr;
    ++holders_;
  }
  return {this, [](ReadLease* lease) {
            const std::lock_guard lock(lease->mutex_);
            if (--lease->holders_ == 0) ::fcntl(lease->fd_, F_SETLEASE, F_UNLCK);
          }};
}

}  // namespace graftfs
