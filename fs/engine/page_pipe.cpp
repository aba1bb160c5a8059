#include "fs/engine/page_pipe.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/error.h"

namespace graftfs {

const File* pipe_pages(const File& file, uint64_t offset, uint64_t length) try {
  thread_local Pipe pipe;
  // What a failed read left behind must not reach the next.
  if (int left = 0; ::ioctl(pipe.output.fd(), FIONREAD, &left) != 0 || left > 0) pipe = Pipe();
  // A range that starts within a page takes one page more.
  const int room = static_cast<int>(length) + ::getpagesize();
  if (::fcntl(pipe.input.fd(), F_GETPIPE_SZ) < room &&
      ::fcntl(pipe.input.fd(), F_SETPIPE_SZ, room) < 0)
    return nullptr;
  auto from = static_cast<off_t>(offset);
  const ssize_t count =
      ::splice(file.fd(), &from, pipe.input.fd(), nullptr, length, SPLICE_F_NONBLOCK);
  return count == static_cast<ssize_t>(length) ? &pipe.output : nullptr;
} catch (const Error&) {
  return nullptr;  // No descriptors are left for a pipe.
}

}  // namespace graftfs
