#include "base/file.h"

#include <fcntl.h>
#include <re2/re2.h>
#include <sys/resource.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <system_error>
#include <utility>

namespace graftfs {

void fail_errno(const Path& path, std::string_view action) {
  const int code = errno;
  const std::string message = fmt::format("{}: cannot {}: {}", path.native(), action,
                                          std::generic_category().message(code));
  if (code == ENFILE) throw OutOfDescriptors(message + "; raise the limit fs.file-max");
  if (code != EMFILE) throw Error(message);
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  throw OutOfDescriptors(
      fmt::format("{}; raise the limit of {} (`ulimit -Hn`, or LimitNOFILE in a unit)", message,
                  limit.rlim_cur));
}

File::File(Path path, int flags, mode_t mode)
    : path_(std::move(path)), fd_(::open(path_.c_str(), flags | O_CLOEXEC, mode)) {
  if (fd_ < 0) fail_errno(path_, "open");
}

File File::adopt(int fd, Path path) {
  if (fd < 0) fail_errno(path, "open");
  File file;
  file.path_ = std::move(path);
  file.fd_ = fd;
  return file;
}

File File::try_open(Path path, int flags) {
  const int fd = ::open(path.c_str(), flags | O_CLOEXEC, 0600);
  return fd < 0 ? File() : adopt(fd, std::move(path));
}

File::File(File&& other) noexcept { *this = std::move(other); }

File& File::operator=(File&& other) noexcept {
  if (this == &other) return *this;
  if (fd_ >= 0) ::close(fd_);
  path_ = std::move(other.path_);
  fd_ = std::exchange(other.fd_, -1);
  return *this;
}

File::~File() {
  if (fd_ >= 0) ::close(fd_);
}

struct stat File::status() const {
  struct stat result {};
  if (::fstat(fd_, &result) != 0) fail_errno(path_, "stat");
  return result;
}

int64_t File::change_time() const { return nanoseconds(status().st_ctim); }

void File::read(uint64_t offset, Bytes out) const {
  for (size_t done = 0; done < out.size();) {
    const ssize_t count =
        ::pread(fd_, out.data() + done, out.size() - done, static_cast<off_t>(offset + done));
    if (count == 0) fail("{}: truncated: it ends before byte {}", path_.native(), offset + done);
    if (count < 0 && errno != EINTR) fail_errno(path_, "read");
    done += std::max<ssize_t>(count, 0);
  }
}

void File::write(uint64_t offset, ConstBytes bytes) const {
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t count =
        ::pwrite(fd_, bytes.data() + done, bytes.size() - done, static_cast<off_t>(offset + done));
    if (count < 0 && errno != EINTR) fail_errno(path_, "write");
    done += std::max<ssize_t>(count, 0);
  }
}

void File::resize(uint64_t size) const {
  if (::ftruncate(fd_, static_cast<off_t>(size)) != 0) fail_errno(path_, "resize");
}

void File::sync() const {
  if (::fsync(fd_) != 0) fail_errno(path_, "sync");
}

void File::page_in(uint64_t offset, uint64_t length) const {
  char last = 0;
  const iovec into{&last, 1};
  if (length == 0 ||
      ::preadv2(fd_, &into, 1, static_cast<off_t>(offset + length - 1), RWF_NOWAIT) == 1)
    return;
  // Sending to nowhere copies nothing, and unlike POSIX_FADV_WILLNEED it reads in large folios.
  static const int nowhere = ::open("/dev/null", O_WRONLY | O_CLOEXEC);
  auto from = static_cast<off_t>(offset);
  ::sendfile(nowhere, fd_, &from, length);
}

Pipe::Pipe() {
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) fail_errno("pipe", "create");
  output = File::adopt(ends[0], "pipe");
  input = File::adopt(ends[1], "pipe");
}

std::pair<File, File> socket_pair(int type, const Path& peer) {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, type | SOCK_CLOEXEC, 0, ends.data()) != 0)
    fail_errno(peer, "make a socket for");
  return {File::adopt(ends[0], peer), File::adopt(ends[1], peer)};
}

std::string read_file(const Path& path, uint64_t limit) {
  return read_rest(File(path, O_RDONLY), limit);
}

std::string read_rest(const File& file, uint64_t limit) {
  const Path& path = file.path();
  std::string text;
  std::array<char, 16 * kKiB> block{};
  while (const ssize_t count = ::read(file.fd(), block.data(), block.size())) {
    if (count < 0 && errno != EINTR) fail_errno(path, "read");
    text.append(block.data(), std::max<ssize_t>(count, 0));
    if (text.size() > limit) fail("{}: larger than the limit of {} bytes", path.native(), limit);
  }
  return text;
}

void replace_file(const Path& path, std::string_view text, mode_t mode) {
  std::string temporary = path.native() + ".XXXXXX";
  const File file = File::adopt(::mkostemp(temporary.data(), O_CLOEXEC), path);
  try {
    file.write(0, bytes_of(text));
    if (::fchmod(file.fd(), mode) != 0 || ::rename(temporary.c_str(), path.c_str()) != 0)
      fail_errno(path, "write");
  } catch (const Error&) {
    ::unlink(temporary.c_str());
    throw;
  }
}

bool is_url(std::string_view text) {
  static const RE2 scheme(R"(^[[:alpha:]][[:alnum:]+.-]*://)", RE2::Latin1);
  return RE2::PartialMatch(std::string(text), scheme);
}

bool is_within(const Path& path, const Path& folder) {
  return std::ranges::mismatch(folder, path).in1 == folder.end();
}

bool is_plain_relative_path(std::string_view path) {
  if (path.size() >= PATH_MAX || path.find('\0') != std::string_view::npos) return false;
  for (size_t start = 0; start <= path.size();) {
    const size_t end = std::min(path.find('/', start), path.size());
    const std::string_view part = path.substr(start, end - start);
    if (part.empty() || part == "." || part == ".." || part.size() > NAME_MAX) return false;
    start = end + 1;
  }
  return true;
}

int64_t nanoseconds(const timespec& time) {
  return static_cast<int64_t>(static_cast<uint64_t>(time.tv_sec) * 1'000'000'000 + time.tv_nsec);
}

}  // namespace graftfs
