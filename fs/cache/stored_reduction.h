#pragma once

#include "fs/cache/cache.h"
#include "overlay/tensor/reduction.h"

namespace graftfs {

// Where the cache keeps a reduction: in a file named by its own digest, so that every shard and
// view that needs it finds it. Those of one source file are one entry, and are evicted together.
// Every call may wait for the cache's disk.
class StoredReduction {
 public:
  // A smaller one is computed about as quickly as it is stored.
  static constexpr uint64_t kLeastInputBytes = 8 * kMiB;

  // Make it before the inputs are read, since its key names the downloads that they come from.
  StoredReduction(Cache& cache, ReductionPtr reduction);

  // Sets the value, if the cache has it undamaged.
  bool restore() const;
  void store() const;

 private:
  Cache& cache_;
  ReductionPtr reduction_;
  Digest key_, entry_key_;
  std::string label_;
};

}  // namespace graftfs
