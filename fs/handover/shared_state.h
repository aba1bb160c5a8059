#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <memory>

#include "base/bytes.h"

namespace graftfs {

// The version covers all that a keeper and its servers must agree on: this header, the messages,
// the ledger and its records. A keeper is never upgraded, so a program must know every version that
// it takes over.
inline constexpr uint64_t kHandoverVersion = 1;

// Each field has one writer, or is only ever raised by an atomic addition. A field that starts at
// zero may be added at the end without a new version.
struct SharedHeader {
  const uint64_t version = kHandoverVersion;  // First, in every version.

  // The keeper writes these.
  int64_t keeper_pid = 0;
  std::atomic<uint64_t> device = 0;
  std::atomic<bool> is_ending = false;
  std::atomic<uint64_t> restarts_finished = 0;
  std::array<char, 2048> restart_error{};  // Written before `restarts_finished` rises.

  // The server writes these.
  std::atomic<bool> can_resend = false;
  std::atomic<uint64_t> restarts = 0, restarts_requested = 0;
  // When the server was last known to answer, in nanoseconds of the monotonic clock.
  std::atomic<int64_t> served_until = 0;

  std::atomic<uint64_t> reloads_requested = 0;

  // The server writes these too.
  std::atomic<int64_t> planning_time = 0;  // For all its views, in nanoseconds.
  std::atomic<uint64_t> changed_under_readers = 0;
  std::atomic<bool> has_wrong_reader = false;  // Set once a changed file has settled.

  // How long readers may wait for a new server, which has to plan every view again.
  std::chrono::seconds recovery_time(std::chrono::seconds least) const {
    const std::chrono::nanoseconds planning(planning_time);
    return std::max(least, std::chrono::floor<std::chrono::seconds>(4 * planning));
  }
};

// The memory that a keeper shares with its servers. It has no name, and ends with the last process
// that has it attached.
class SharedState {
 public:
  // A keeper makes it with this.
  SharedState();
  // A server attaches it with this, which throws if it has another version.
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
