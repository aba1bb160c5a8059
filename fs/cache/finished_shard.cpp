#include "fs/cache/finished_shard.h"

#include <fcntl.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <array>

#include "base/error.h"
#include "fs/cache/inventory.h"

namespace graftfs {
namespace {

constexpr timespec kSealTime{.tv_sec = 1'000'000'000, .tv_nsec = 0};

bool bears_seal(const File& file, uint64_t size) {
  struct stat status {};
  return ::fstat(file.fd(), &status) == 0 && static_cast<uint64_t>(status.st_size) == size &&
         nanoseconds(status.st_mtim) == nanoseconds(kSealTime);
}

}  // namespace

std::shared_ptr<const FinishedShard> FinishedShard::open(const Path& entry, uint64_t size) {
  const Path path = entry / kFinishedShardFile;
  const int fd = ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (fd < 0) return nullptr;
  auto shard = std::make_shared<FinishedShard>(File::adopt(fd, path), size);
  if (shard->is_intact()) return shard;
  shard->drop();
  return nullptr;
}

void FinishedShard::seal(const File& complete) {
  // Some FUSE file systems ignore a change of one time alone.
  const std::array times{timespec{.tv_nsec = UTIME_NOW}, kSealTime};
  if (::futimens(complete.fd(), times.data()) != 0) fail_errno(complete.path(), "set the time of");
}

void FinishedShard::publish(const File& sealed, const Path& entry, uint64_t size) {
  // Passthrough skips checksums, so the bytes must be on disk before the name is.
  sealed.sync();
  if (!bears_seal(sealed, size) || !is_still_linked(sealed))
    fail("{}: changed while it was being finished", sealed.path().native());
  if (::rename(sealed.path().c_str(), (entry / kFinishedShardFile).c_str()) != 0)
    fail_errno(sealed.path(), "rename");
}

bool FinishedShard::is_intact() const {
  if (!bears_seal(file_, size_)) was_damaged_ = true;
  return !was_damaged_;
}

bool FinishedShard::read(uint64_t offset, Bytes out) const {
  try {
    file_.read(offset, out);
    return is_intact();
  } catch (const Error&) {
    return false;
  }
}

void FinishedShard::drop() const {
  if (is_still_linked(file_) && ::unlink(file_.path().c_str()) == 0)
    spdlog::warn("{} was damaged, and has been dropped from the cache", file_.path().native());
}

bool is_still_linked(const File& file) {
  struct stat named {};
  struct stat held {};
  return ::stat(file.path().c_str(), &named) == 0 && ::fstat(file.fd(), &held) == 0 &&
         named.st_ino == held.st_ino;
}

}  // namespace graftfs
