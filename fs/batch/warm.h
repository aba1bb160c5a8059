#pragma once

#include "fs/engine/engine.h"
#include "overlay/plan/plan.h"

namespace graftfs {

struct WarmOptions {
  unsigned part = 0, parts = 1;
  bool copies = false;  // Also stores the composed files that only move bytes.
};

struct WarmedFile {
  std::string path;
  uint64_t size;
  bool was_cached;
};

// Finishes one part's share of the plan's files in the cache, or throws.
std::vector<WarmedFile> warm_cache(Engine& engine, const Plan& plan, const WarmOptions& options);

}  // namespace graftfs
