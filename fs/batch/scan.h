#pragma once

#include <functional>

#include "fs/cache/cache.h"
#include "fs/cache/finished_shard.h"
#include "overlay/container/view_file.h"

namespace graftfs {

// Calls `visit(offset, bytes)` for all of `file` in order, computing afresh on `threads` threads
// within a fixed memory budget. No block spans two tensors or cuts an element.
void scan_file(const ViewFilePtr& file, unsigned threads,
               const std::function<void(uint64_t offset, ConstBytes bytes)>& visit);

// Compares what the cache would serve for a file with bytes computed afresh.
class CacheAudit {
 public:
  CacheAudit(Cache& cache, const ViewFilePtr& file);

  // False if the cache holds other bytes here. The damaged entry is then dropped.
  bool agrees(uint64_t offset, ConstBytes fresh);

 private:
  ViewFilePtr file_;
  std::shared_ptr<const FinishedShard> shard_;
};

}  // namespace graftfs
