#include "fs/handover/message.h"

#include <unistd.h>

#include <cstring>
#include <thread>

namespace graftfs {
namespace {

struct MessagePacket {
  static constexpr uint64_t kMark = 0x7366'7466'6172'67;

  uint64_t mark = kMark, kind = 0, id = 0;
  std::array<char, 32 * kKiB> text;
};
constexpr size_t kPacketHeadBytes = offsetof(MessagePacket, text);

}  // namespace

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
  auto [size, file] =
      receive_with_file(socket, std::as_writable_bytes(std::span(&packet, 1)), "a kept file");
  if (size < static_cast<ssize_t>(kPacketHeadBytes) || packet.mark != MessagePacket::kMark)
    return std::nullopt;
  return Message{static_cast<Message::Kind>(packet.kind), packet.id,
                 std::string(packet.text.data(), size - kPacketHeadBytes), std::move(file)};
}

}  // namespace graftfs
