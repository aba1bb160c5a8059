#pragma once

// Local sockets that carry descriptors.

#include <sys/socket.h>

#include <array>

#include "base/file.h"

namespace graftfs {

using DescriptorRoom = std::array<char, CMSG_SPACE(sizeof(int))>;

struct Received {
  ssize_t size;  // As recvmsg gives it.
  File file;     // Not open if no descriptor came.
};
Received receive_with_file(const File& socket, Bytes out, const Path& file_name);

}  // namespace graftfs
