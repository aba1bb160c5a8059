#pragma once

#include "fs/engine/engine.h"

namespace graftfs {

// Reads the extents of a mounted file that only move bytes of its sources. Thread-safe.
class CopyReader {
 public:
  // The kernel copies spliced pages only after our check, so nobody may write them until then.
  struct Spliced {
    const File& pipe;
    std::shared_ptr<const void> lease;
  };

  CopyReader(Engine& engine, ViewFilePtr file) : engine_(engine), file_(std::move(file)) {}

  // Runs `read`, which reads the range, on a thread that may wait for its disks, after any
  // download.
  void run(ByteRange range, Moment arrival, const Workers::Task& read, const IoQueue::Then& then);
  // For `read`: the checked range in this thread's pipe, if it is large and one run of a source.
  std::optional<Spliced> splice(ByteRange range) const;

  // Pages in the range, and returns how much of it lies past the end of the file.
  uint64_t prefetch(ByteRange range);
  // A loader has opened the file, and may read all of it again.
  void restart();

 private:
  Engine& engine_;
  const ViewFilePtr file_;

  std::mutex mutex_;              // Only for `prefetched_`. Taken before the engine's.
  std::vector<bool> prefetched_;  // Each block, since restart().
};

}  // namespace graftfs
