// The forms of read that libc exports.

#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

#include "preload/next.h"
#include "preload/shared_read.h"

namespace graftfs {
namespace {

static_assert(sizeof(off_t) == sizeof(off64_t), "the names that end in 64 are taken for aliases");

constinit Next<ssize_t(int, void*, size_t)> libc_read("read");
constinit Next<ssize_t(int, void*, size_t, off_t)> libc_pread("pread");
constinit Next<ssize_t(int, const iovec*, int)> libc_readv("readv");
constinit Next<ssize_t(int, const iovec*, int, off_t)> libc_preadv("preadv");
constinit Next<ssize_t(int, const iovec*, int, off_t, int)> libc_preadv2("preadv2");

// So that a signal handler's read never has to call dlsym.
[[gnu::constructor]] void find_read_calls() {
  libc_read.find();
  libc_pread.find();
  libc_readv.find();
  libc_preadv.find();
  libc_preadv2.find();
}

// Empty if the kernel would refuse them.
std::span<const iovec> parts_of(const iovec* parts, int count) {
  return {parts,
          parts != nullptr && count > 0 && count <= IOV_MAX ? static_cast<size_t>(count) : 0};
}

}  // namespace

ssize_t next_pread(int fd, void* buffer, size_t length, off_t offset) {
  return libc_pread.find()(fd, buffer, length, offset);
}

GRAFTFS_REPLACES ssize_t read(int fd, void* buffer, size_t length) {
  const iovec part{buffer, length};
  const auto count = read_shared(fd, {&part, 1}, kAtPosition);
  return count ? *count : libc_read.find()(fd, buffer, length);
}

GRAFTFS_REPLACES ssize_t pread(int fd, void* buffer, size_t length, off_t offset) {
  const iovec part{buffer, length};
  const auto count = offset < 0 ? std::nullopt : read_shared(fd, {&part, 1}, offset);
  return count ? *count : next_pread(fd, buffer, length, offset);
}

GRAFTFS_REPLACES ssize_t readv(int fd, const iovec* parts, int part_count) {
  const auto count = read_shared(fd, parts_of(parts, part_count), kAtPosition);
  return count ? *count : libc_readv.find()(fd, parts, part_count);
}

GRAFTFS_REPLACES ssize_t preadv(int fd, const iovec* parts, int part_count, off_t offset) {
  const auto count =
      offset < 0 ? std::nullopt : read_shared(fd, parts_of(parts, part_count), offset);
  return count ? *count : libc_preadv.find()(fd, parts, part_count, offset);
}

GRAFTFS_REPLACES ssize_t preadv2(int fd, const iovec* parts, int part_count, off_t offset,
                                 int flags) {
  const auto count =
      flags != 0 ? std::nullopt : read_shared(fd, parts_of(parts, part_count), offset);
  if (count) return *count;
  // glibc has it only from 2.26.
  return libc_preadv2.find() != nullptr
             ? libc_preadv2.found()(fd, parts, part_count, offset, flags)
             : ::syscall(SYS_preadv2, fd, parts, part_count, offset, 0L, flags);
}

GRAFTFS_REPLACES ssize_t pread64(int fd, void* buffer, size_t length, off64_t offset) {
  return pread(fd, buffer, length, offset);
}

GRAFTFS_REPLACES ssize_t preadv64(int fd, const iovec* parts, int part_count, off64_t offset) {
  return preadv(fd, parts, part_count, offset);
}

GRAFTFS_REPLACES ssize_t preadv64v2(int fd, const iovec* parts, int part_count, off64_t offset,
                                    int flags) {
  return graftfs::preadv2(fd, parts, part_count, offset, flags);
}

}  // namespace graftfs
