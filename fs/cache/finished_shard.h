#pragma once

#include <atomic>
#include <memory>

#include "base/file.h"

namespace graftfs {

// A file of the cache with all its chunks. Unless it is mixed, the kernel may read it directly.
// It is recognised by its size and by a fixed modification time, which any write would change.
class FinishedShard {
 public:
  // Null if the entry has none. A damaged one is dropped.
  static std::shared_ptr<const FinishedShard> open(const Path& entry, uint64_t size);
  // Publishing takes two calls, so that a check in between covers every earlier write.
  static void seal(const File& complete);
  static void publish(const File& sealed, const Path& entry, uint64_t size);

  FinishedShard(File file, uint64_t size) : file_(std::move(file)), size_(size) {}

  const File& file() const { return file_; }
  bool is_intact() const;
  // Whether is_intact() has ever said no. It touches no disk.
  bool was_damaged() const { return was_damaged_; }
  // False if it is damaged; `out` then means nothing.
  bool read(uint64_t offset, Bytes out) const;
  void drop() const;

 private:
  File file_;
  uint64_t size_;
  mutable std::atomic<bool> was_damaged_ = false;
};

// Whether the path that `file` was opened by still names it.
bool is_still_linked(const File& file);

}  // namespace graftfs
