#pragma once

#include <list>
#include <mutex>
#include <unordered_map>

#include "overlay/tensor/data.h"

namespace graftfs {

// The memory that the library hands to its caller. It leaves the host's allocator as it is, and
// maps all but small tensors itself. Thread-safe.
class TensorMemory {
 public:
  // Never destroyed, since a tensor may be freed as the process ends.
  static TensorMemory& own();

  // Its contents are undefined.
  Bytes allocate(uint64_t size);
  // A private mapping of a range of the data, or nothing if copying is safer or quicker.
  Bytes map(const Data& data, ByteRange range, uint64_t alignment);
  void release(void* start);

  // Freed memory is kept for the next tensor only while a view is open.
  void add_view();
  void remove_view();

  // A fork holds it, so that the child's copy is whole.
  std::mutex mutex;

 private:
  struct Mapping {
    void* start;
    size_t size;
    bool is_of_file;
  };

  // Unmaps the oldest spare memory beyond the limit. It releases the lock.
  void trim(std::unique_lock<std::mutex>& lock);

  std::unordered_map<void*, Mapping> lent_;  // By the address that the caller has.
  std::list<Mapping> spare_;                 // Oldest first.
  uint64_t spare_bytes_ = 0;
  size_t file_mappings_ = 0, views_ = 0;
};

}  // namespace graftfs
