// The forms of read that libc exports. Large reads of a view go straight to the files behind it.

#include <fcntl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <climits>
#include <ctime>
#include <optional>
#include <span>
#include <utility>

#include "preload/next.h"
#include "preload/view_file.h"

namespace graftfs {
namespace {

static_assert(sizeof(off_t) == sizeof(off64_t), "the names that end in 64 are taken for aliases");

constinit Next<ssize_t(int, void*, size_t)> libc_read("read");
constinit Next<ssize_t(int, void*, size_t, off_t)> libc_pread("pread");
constinit Next<ssize_t(int, const iovec*, int)> libc_readv("readv");
constinit Next<ssize_t(int, const iovec*, int, off_t)> libc_preadv("preadv");
constinit Next<ssize_t(int, const iovec*, int, off_t, int)> libc_preadv2("preadv2");

// They are found at the start, so that a signal handler's read never has to call dlsym.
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

// This offset stands for the descriptor's own position, which the read then moves.
constexpr off_t kAtPosition = -1;

// pread as it would be without this library.
ssize_t next_pread(int fd, void* buffer, size_t length, off_t offset) {
  return libc_pread.find()(fd, buffer, length, offset);
}

// Shorter reads are passed on at once, so that pipes and sockets pay nothing.
constexpr uint64_t kLeastSharedRead = 64 << 10, kLeastReadRun = 16 << 10;
constexpr uint64_t kLeastDirectRead = 1 << 20, kReportedBytes = 4 << 20;
constexpr uint64_t kLongestRead = INT_MAX & -4096;  // As in Linux.

// The mount's last answer to this thread, which spares most reads a question. It is true for as
// long as its file has its stamp, and is dropped each second only to learn of new files in the
// cache.
struct LastAnswer {
  uint64_t device, inode, asked_offset;
  time_t second;
  SharedRun run;
  uint64_t unreported_bytes;
  bool is_in_use;  // A signal handler must not use it during another read.
};
constinit thread_local LastAnswer last_answer{};

SharedRun& run_from(const OpenViewFile& file, uint64_t offset, uint64_t end) {
  LastAnswer& last = last_answer;
  const time_t now = std::time(nullptr);
  if (last.device != file.device || last.inode != file.inode || last.second != now ||
      offset < last.asked_offset || offset >= last.run.offset + last.run.length) {
    if (last.device != file.device || last.inode != file.inode) last.unreported_bytes = 0;
    last = {file.device,
            file.inode,
            offset,
            now,
            file.find_run({offset, end, 1, kLeastReadRun}),
            last.unreported_bytes,
            true};
  }
  return last.run;
}

// The stamp is checked afterwards too, as the mount checks a source after each read.
bool read_run(const OpenViewFile& file, SharedRun& run, char* out, uint64_t offset,
              uint64_t length) {
  const RunFile source(run);
  const auto from = static_cast<off_t>(run.file_offset + offset - run.offset);
  errno = source ? EIO : errno;
  if (!source || next_pread(source.fd(), out, length, from) != static_cast<ssize_t>(length) ||
      !source.is_unchanged()) {
    file.report_refusal(run, errno);
    run = {run.offset + run.length};
    return false;
  }
  uint64_t& unreported = last_answer.unreported_bytes;
  if ((unreported += length) >= kReportedBytes || offset + length == run.offset + run.length)
    file.report(0, std::exchange(unreported, 0));
  return true;
}

// This uses a second descriptor, since the program's other threads may be using the flags of its
// own.
ssize_t read_direct(const OpenViewFile& file, char* out, uint64_t offset, uint64_t length) {
  std::array<char, 48> path{"/proc/thread-self/fd/"};
  std::to_chars(std::ranges::find(path, '\0'), path.end() - 1, file.fd);
  const int fd = ::open(path.data(), O_RDONLY | O_DIRECT | O_CLOEXEC);
  if (fd < 0) return -1;
  const auto same = OpenViewFile::of(fd);
  const ssize_t count = same && same->device == file.device && same->inode == file.inode
                            ? next_pread(fd, out, length, static_cast<off_t>(offset))
                            : -1;
  ::close(fd);
  return count;
}

// Reads some of the range, which ends at `end` with the later parts of the same read.
ssize_t read_some(const OpenViewFile& file, char* out, uint64_t offset, uint64_t length,
                  uint64_t end) {
  SharedRun& run = run_from(file, offset, end);
  const bool is_in_run = offset >= run.offset;
  length = std::min(length, (is_in_run ? run.offset + run.length : run.offset) - offset);
  if (is_in_run && read_run(file, run, out, offset, length)) return static_cast<ssize_t>(length);
  if (run.prefers_direct != 0 && length >= kLeastDirectRead)
    if (const ssize_t count = read_direct(file, out, offset, length); count > 0) return count;
  return next_pread(file.fd, out, length, static_cast<off_t>(offset));
}

// What was read before an error counts, as it does in the kernel.
ssize_t read_parts(const OpenViewFile& file, std::span<const iovec> parts, uint64_t start,
                   uint64_t end) {
  uint64_t offset = start;
  for (const iovec& part : parts) {
    for (uint64_t done = 0; done < part.iov_len && offset < end;) {
      const ssize_t count = read_some(file, static_cast<char*>(part.iov_base) + done, offset,
                                      std::min(part.iov_len - done, end - offset), end);
      if (count <= 0) return offset > start ? static_cast<ssize_t>(offset - start) : count;
      done += count;
      offset += count;
    }
  }
  return static_cast<ssize_t>(offset - start);
}

std::optional<ssize_t> read_view(const OpenViewFile& file, std::span<const iovec> parts,
                                 uint64_t length, off_t offset) {
  const NoCancellation whole;
  const bool moves = offset == kAtPosition;
  if (moves) offset = ::lseek(file.fd, 0, SEEK_CUR);
  if (offset < 0 || static_cast<uint64_t>(offset) >= file.size) return std::nullopt;
  length = std::min(length, file.size - offset);
  if (const SharedRun& run = run_from(file, offset, offset + length);
      run.offset >= offset + length && run.prefers_direct == 0)
    return std::nullopt;
  const auto wanted = static_cast<off_t>(length);
  // One seek claims the range, since other threads and processes may share the position.
  if (moves && (offset = ::lseek(file.fd, wanted, SEEK_CUR) - wanted) < 0) return std::nullopt;
  const ssize_t count = read_parts(file, parts, offset, std::min(offset + length, file.size));
  if (moves && count < wanted) ::lseek(file.fd, std::max<ssize_t>(count, 0) - wanted, SEEK_CUR);
  return count;
}

// Does a large read of a view's file past the mount's page cache, with the result and errno of
// preadv2. Null if it is any other read, which the caller then passes on.
std::optional<ssize_t> read_shared(int fd, std::span<const iovec> parts, off_t offset) {
  uint64_t length = 0;
  for (const iovec& part : parts) length += std::min(part.iov_len, kLongestRead - length);
  if (length < kLeastSharedRead || last_answer.is_in_use) return std::nullopt;
  const int kept = errno;
  last_answer.is_in_use = true;
  const auto file = OpenViewFile::of(fd);
  const std::optional<ssize_t> count =
      file ? read_view(*file, parts, length, offset) : std::nullopt;
  last_answer.is_in_use = false;
  if (count.value_or(0) >= 0) errno = kept;
  return count;
}

}  // namespace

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
