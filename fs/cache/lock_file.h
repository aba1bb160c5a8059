#pragma once

#include <chrono>

#include "base/digest.h"
#include "base/file.h"

namespace graftfs {

// The locks of a cache, as bytes of one file that we never unlink. They belong to the open
// file, so unlike classic fcntl locks they exclude threads too and survive unrelated closes.
class LockFile {
 public:
  enum class Mode : uint8_t { Shared, Exclusive };

  // Held while room is reserved. It guards the running total, which is all that the file holds.
  static constexpr uint64_t kInventory = 0;
  // Shared by whoever uses the entry; eviction takes it exclusively.
  static uint64_t use_of(const Digest& key);
  static uint64_t writer_of(const Digest& key) { return use_of(key) + 1; }

  // On a read-only file system, only shared locks can be taken.
  explicit LockFile(const Path& folder);

  // Polls, so that a stopped process cannot hold anyone up for longer than `timeout`.
  bool lock(uint64_t place, Mode mode, std::chrono::milliseconds timeout = {}) const;
  void unlock(uint64_t place) const;
  bool is_locked_elsewhere(uint64_t place) const;
  const File& file() const { return file_; }

 private:
  File file_;
};

}  // namespace graftfs
