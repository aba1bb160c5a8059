#include "fs/handover/message.h"

#include <sys/socket.h>

#include <array>
#include <cstring>
#include <thread>

namespace graftfs {
namespace {

constexpr const char* kSocketName = "the keeper's socket";

struct MessagePacket {
  static constexpr uint64_t kMark = 0x7366'7466'6172'67;

  uint64_t mark = kMark, kind = 0, id = 0;
  std::array<char, 32 * kKiB> text;
};
constexpr size_t kPacketHeadBytes = offsetof(MessagePacket, text);

using DescriptorRoom = std::array<char, CMSG_SPACE(sizeof(int))>;

}  // namespace

std::pair<File, File> message_sockets() {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0)
    fail_errno(kSocketName, "create");
  return {File::adopt(ends[0], kSocketName), File::adopt(ends[1], kSocketName)};
}

bool send_message(const File& socket, const Message& message, const File* file) {
  MessagePacket packet;
  packet.kind = static_cast<uint64_t>(message.kind);
  packet.id = message.id;
  iovec data{&packet, kPacketHeadBytes + message.text.copy(packet.text.data(), packet.text.size())};
  alignas(cmsghdr) DescriptorRoom room{};
  msghdr header{.msg_iov = &data, .msg_iovlen = 1};
  if (file != nullptr && *file) {
    const int fd = file->fd();
    header.msg_control = room.data();
    header.msg_controllen = room.size();
    *CMSG_FIRSTHDR(&header) = {CMSG_LEN(sizeof fd), SOL_SOCKET, SCM_RIGHTS};
    std::memcpy(CMSG_DATA(CMSG_FIRSTHDR(&header)), &fd, sizeof fd);
  }
  // A user may have only so many descriptors on their way, and the receiver is taking them.
  for (int tries = 0; ::sendmsg(socket.fd(), &header, MSG_NOSIGNAL) < 0; ++tries) {
    if ((errno != EINTR && errno != ETOOMANYREFS) || tries == 1000) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

std::optional<Message> receive_message(const File& socket) {
  MessagePacket packet;
  iovec data{&packet, sizeof packet};
  alignas(cmsghdr) DescriptorRoom room{};
  msghdr header{
      .msg_iov = &data, .msg_iovlen = 1, .msg_control = room.data(), .msg_controllen = room.size()};
  const ssize_t size = TEMP_FAILURE_RETRY(::recvmsg(socket.fd(), &header, MSG_CMSG_CLOEXEC));
  if (size < static_cast<ssize_t>(kPacketHeadBytes) || packet.mark != MessagePacket::kMark)
    return std::nullopt;
  Message message{static_cast<Message::Kind>(packet.kind), packet.id,
                  std::string(packet.text.data(), size - kPacketHeadBytes)};
  if (const cmsghdr* passed = CMSG_FIRSTHDR(&header)) {
    int fd = -1;
    std::memcpy(&fd, CMSG_DATA(passed), sizeof fd);
    message.file = File::adopt(fd, "a kept file");
  }
  return message;
}

}  // namespace graftfs
