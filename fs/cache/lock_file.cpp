#include "fs/cache/lock_file.h"

#include <fcntl.h>

#include <thread>

namespace graftfs {
namespace {

struct flock one_byte(uint64_t place, int type) {
  return {.l_type = static_cast<short>(type),
          .l_whence = SEEK_SET,
          .l_start = static_cast<off_t>(place),
          .l_len = 1};
}

File open_lock_file(const Path& path) {
  File file = File::try_open(path, O_RDWR | O_CREAT);
  return file ? std::move(file) : File(path, O_RDONLY);
}

}  // namespace

uint64_t LockFile::use_of(const Digest& key) { return ((leading_bits(key) >> 3) + 1) * 2; }

LockFile::LockFile(const Path& folder) : file_(open_lock_file(folder / "locks")) {}

bool LockFile::lock(uint64_t place, Mode mode, std::chrono::milliseconds timeout) const {
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  const struct flock request = one_byte(place, mode == Mode::Shared ? F_RDLCK : F_WRLCK);
  while (::fcntl(file_.fd(), F_OFD_SETLK, &request) != 0) {
    const bool contended = errno == EAGAIN || errno == EACCES;
    if (!contended || std::chrono::steady_clock::now() >= deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return true;
}

void LockFile::unlock(uint64_t place) const {
  const struct flock request = one_byte(place, F_UNLCK);
  ::fcntl(file_.fd(), F_OFD_SETLK, &request);
}

bool LockFile::is_locked_elsewhere(uint64_t place) const {
  struct flock request = one_byte(place, F_WRLCK);
  return ::fcntl(file_.fd(), F_OFD_GETLK, &request) != 0 || request.l_type != F_UNLCK;
}

}  // namespace graftfs
