#include "overlay/source/read_lease.h"

#include <fcntl.h>

#include <csignal>

namespace graftfs {

ReadLease::Hold ReadLease::hold() {
  {
    const std::lock_guard lock(mutex_);
    // A waiting writer is announced by a signal. The usual one kills; this one is ignored.
    const bool granted = holders_ > 0 ? ::fcntl(fd_, F_GETLEASE) == F_RDLCK
                                      : ::fcntl(fd_, F_SETSIG, SIGURG) == 0 &&
                                            ::fcntl(fd_, F_SETLEASE, F_RDLCK) == 0;
    if (!granted) return nullptr;
    ++holders_;
  }
  return {this, [](ReadLease* lease) {
            const std::lock_guard lock(lease->mutex_);
            if (--lease->holders_ == 0) ::fcntl(lease->fd_, F_SETLEASE, F_UNLCK);
          }};
}

}  // namespace graftfs
