#pragma once

#include <sys/stat.h>

#include <filesystem>
#include <string>

#include "base/bytes.h"
#include "base/error.h"

namespace graftfs {

using Path = std::filesystem::path;

// This error says nothing about the file, so no caller may conclude that the file is absent.
class OutOfDescriptors : public Error {
 public:
  using Error::Error;
};

// Throws "PATH: cannot ACTION: " and the text of errno, with the limit to raise if there is one.
[[noreturn]] void fail_errno(const Path& path, std::string_view action);

// An open descriptor. Every failure throws an error that names the path.
class File {
 public:
  File() = default;
  File(Path path, int flags, mode_t mode = 0600);
  // Takes over a descriptor that is already open.
  static File adopt(int fd, Path path);
  // The result is not open if that fails.
  static File try_open(Path path, int flags);
  File(File&& other) noexcept;
  File& operator=(File&& other) noexcept;
  ~File();

  explicit operator bool() const { return fd_ >= 0; }
  int fd() const { return fd_; }
  const Path& path() const { return path_; }
  struct stat status() const;
  int64_t change_time() const;
  // A path that leads to the open file, even after a rename.
  Path proc_path() const { return "/proc/self/fd/" + std::to_string(fd_); }

  // Fills all of `out`: a file that shrank must never read as zeros.
  void read(uint64_t offset, Bytes out) const;
  void write(uint64_t offset, ConstBytes bytes) const;
  void resize(uint64_t size) const;
  void sync() const;
  // Brings a range into the page cache, and waits for it. Errors are left for a read to find.
  void page_in(uint64_t offset, uint64_t length) const;

 private:
  Path path_;
  int fd_ = -1;
};

struct Pipe {
  Pipe();
  File output, input;  // What is written to `input` comes out of `output`.
};

// Both ends of a local socket. `peer` names whoever has the other end.
std::pair<File, File> socket_pair(int type, const Path& peer);

// Reads to the end, also from a pipe. Refuses more than `limit` bytes.
std::string read_file(const Path& path, uint64_t limit);
std::string read_rest(const File& file, uint64_t limit);
// Writes a temporary file and renames it, so readers see the old text or the new.
void replace_file(const Path& path, std::string_view text, mode_t mode = 0600);

// Whether `text` starts with a scheme, as in https://, and so is no path.
bool is_url(std::string_view text);
// Whether `path` is `folder` or lies below it. Both must be canonical.
bool is_within(const Path& path, const Path& folder);
// Whether joining `path` to a folder names something inside it, in exactly one way.
bool is_plain_relative_path(std::string_view path);

int64_t nanoseconds(const timespec& time);

}  // namespace graftfs
