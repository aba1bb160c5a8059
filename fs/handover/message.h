#pragma once

// What a server tells its keeper. The keeper only answers Fetch, and gives its one order by
// SIGTERM: to end the mount if the shared header says so, and otherwise to leave it to a successor.

#include <sys/socket.h>

#include <array>
#include <optional>

#include "base/file.h"

namespace graftfs {

using DescriptorRoom = std::array<char, CMSG_SPACE(sizeof(int))>;

struct Received {
  ssize_t size;  // As recvmsg gives it.
  File file;     // Not open if no descriptor came.
};
Received receive_with_file(const File& socket, Bytes out, const Path& file_name);

// A successor is started as `graftfs ROLE ID DIR`, with the id of the shared memory, and its socket
// as standard input.
inline constexpr std::string_view kTakeOverRole = "--take-over", kTrialRole = "--try-to-take-over";

struct Message {
  enum class Kind : uint8_t {
    Keep,   // `file`, under `id`.
    Fetch,  // The answer is a Keep, without a file if there is none.
    Drop,
    Planned,    // The first server has views to mount.
    Ready,      // It answers requests, or on trial it could. `file` is its program.
    Recovered,  // It has answered all that its predecessor left unanswered.
    Restart,    // The header has a new request.
    Unmounted,  // Someone else has ended the mount.
    Failed,     // `text` says why it cannot start.
    CannotRun   // From the keeper's fork. `id` is an errno.
  };
  // Other ids are random.
  static constexpr uint64_t kChannel = 1, kInotify = 2;

  Kind kind;
  uint64_t id = 0;
  std::string text = {};
  File file = {};
};

// `file` goes in place of the message's own. False if the other end has gone.
bool send_message(const File& socket, const Message& message, const File* file = nullptr);
// Null if the other end has gone, or sends something else.
std::optional<Message> receive_message(const File& socket);

}  // namespace graftfs
