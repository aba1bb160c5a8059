#pragma once

#include <array>
#include <atomic>
#include <memory>

#include "base/bytes.h"

namespace graftfs {

// Of all that a keeper and its servers must agree on: this header, the messages, the ledger and its
// records. A keeper is never upgraded, so a program must know every version that it takes over.
inline constexpr uint64_t kHandoverVersion = 1;

// Each field has one writer, or is only ever raised by an atomic addition.
struct SharedHeader {
  const uint64_t version = kHandoverVersion;  // First, in every version.

  // The keeper's.
  int64_t keeper_pid = 0;
  std::atomic<uint64_t> device = 0;
  std::atomic<bool> is_ending = false;
  std::atomic<uint64_t> restarts_finished = 0;
  std::array<char, 2048> restart_error{};  // Written before `restarts_finished` rises.

  // The server's.
  std::atomic<bool> can_resend = false;
  std::atomic<uint64_t> restarts = 0, restarts_requested = 0;
  std::atomic<int64_t> served_until = 0;  // At least. In nanoseconds of the monotonic clock.

  std::atomic<uint64_t> reloads_requested = 0;
};

// The memory that a keeper shares with its servers. It has no name, and ends with the last process
// that has it attached.
class SharedState {
 public:
  // For a keeper.
  SharedState();
  // Throws if it is of another version.
  explicit SharedState(int id);
  ~SharedState();

  int id() const;
  SharedHeader& header() const;
  // The keeper never looks at it.
  Bytes ledger_memory() const;

 private:
  struct Segment;

  std::unique_ptr<Segment> segment_;
};

}  // namespace graftfs
