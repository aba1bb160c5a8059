#pragma once

#include <map>

#include "fs/cache/cached_shard.h"
#include "fs/read/workers.h"

namespace graftfs {

// Makes one reduction ready, from the cache if it is there, and keeps it in the cache.
void settle_reduction(const Reduction& reduction, CachedShard& shard);

// Lets a chunk wait for reductions without holding a worker.
class ReductionQueue {
 public:
  // Called with an empty error once all are ready.
  using Then = std::function<void(const std::string& error)>;

  explicit ReductionQueue(Workers& workers) : workers_(workers) {}

  // Computes on this thread those that nobody is computing. If another worker is at one, this
  // returns at once and `then` is called later.
  void after(std::vector<const Reduction*> needed, const std::shared_ptr<CachedShard>& shard,
             Urgency urgency, const Then& then);

 private:
  Workers& workers_;
  std::mutex mutex_;
  std::map<const Reduction*, std::vector<Then>> running_;
};

}  // namespace graftfs
