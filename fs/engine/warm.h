#pragma once

#include "fs/cache/cache.h"
#include "overlay/plan/plan.h"

namespace graftfs {

struct WarmOptions {
  unsigned threads = 1;
  unsigned part = 0, parts = 1;
  bool copies = false;  // Also stores the composed files that only move bytes.
};

struct WarmedFile {
  std::string path;
  uint64_t size;
  bool was_cached;
};

// Finishes one part's share of the plan's files in the cache, or throws.
std::vector<WarmedFile> warm_cache(const Plan& plan, Cache& cache, const WarmOptions& options);

}  // namespace graftfs
