#include "fs/handover/socket.h"

#include <unistd.h>

#include <cstring>

namespace graftfs {

Received receive_with_file(const File& socket, Bytes out, const Path& file_name) {
  iovec data{out.data(), out.size()};
  alignas(cmsghdr) DescriptorRoom room{};
  msghdr header{
      .msg_iov = &data, .msg_iovlen = 1, .msg_control = room.data(), .msg_controllen = room.size()};
  const ssize_t size = TEMP_FAILURE_RETRY(::recvmsg(socket.fd(), &header, MSG_CMSG_CLOEXEC));
  if (size <= 0 || CMSG_FIRSTHDR(&header) == nullptr) return {size};
  int fd = -1;
  std::memcpy(&fd, CMSG_DATA(CMSG_FIRSTHDR(&header)), sizeof fd);
  return {size, File::adopt(fd, file_name)};
}

}  // namespace graftfs
