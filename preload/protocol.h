#pragma once

// What the preload library and a mount say to each other, by ioctl on an open file of a view. The
// two may be of different releases, so a message that changes takes a new command number.

#include <sys/ioctl.h>
#include <sys/stat.h>

#include <array>
#include <cstdint>

namespace graftfs {

// A file of a view has this bit, and no higher one, in its inode number.
inline constexpr uint64_t kViewInodeBit = uint64_t{1} << 52;

using SharedPath = std::array<char, 1024>;

// A stamp differs for any other file, and after any write.
struct FileStamp {
  static FileStamp of(const struct stat& status) {
    return {status.st_dev,         status.st_ino,          status.st_size,
            status.st_mtim.tv_sec, status.st_mtim.tv_nsec, status.st_ctim.tv_sec,
            status.st_ctim.tv_nsec};
  }

  bool operator==(const FileStamp&) const = default;

  uint64_t device, inode;
  int64_t size, modified, modified_nanoseconds, changed, changed_nanoseconds;
};

// Asks for the first run from `offset` on that lies in a file on disk.
struct RunQuery {
  uint64_t offset, end;
  uint64_t alignment;  // The run must have the same offset in both files, modulo this.
  uint64_t least_length;
};

// Bytes [offset, offset + length) of the view's file are those from `file_offset` on in `path`, for
// as long as that has `stamp`. With a length of 0, no run starts before `offset`.
struct SharedRun {
  uint64_t offset, length, file_offset;
  uint64_t prefers_direct;  // Large reads before the run should skip the page cache.
  FileStamp stamp;
  SharedPath path;
};

union RunExchange {
  RunQuery query;
  SharedRun answer;
};

// What the library has done, for `status`.
struct SharingReport {
  uint64_t mapped_bytes, read_bytes;
  int64_t error;  // If not 0, why it could not use `path`.
  SharedPath path;
};

inline constexpr unsigned kFindRunCommand = _IOWR('g', 0xb1, RunExchange);
inline constexpr unsigned kReportSharingCommand = _IOW('g', 0xb2, SharingReport);

}  // namespace graftfs
