#pragma once

// Finishes whole files in the cache, beside other processes that may do the same.

#include "fs/batch/batch.h"
#include "fs/engine/engine.h"
#include "overlay/plan/plan.h"

namespace graftfs {

struct CacheJob {
  enum class Holds : uint8_t { WhatIsComputed, EveryByte };

  // The entry is held, and so not evicted, for as long as the job lives.
  CacheJob(Cache& cache, std::string label, ViewFilePtr of, Holds holds = Holds::WhatIsComputed);

  bool is_done() const;

  std::string path;
  ViewFilePtr file;
  std::shared_ptr<CachedShard> shard;
  std::string refusal = {};  // Why the cache has not taken it.
};

// Warns if the cache will not recognise one of the jobs' sources after a remount.
void warn_of_passing_identity(const std::vector<CacheJob*>& jobs);

enum class Refusals : uint8_t { Throw, Record };

// Returns once each job is done or refused. `poll` is called often, from any thread, and may throw.
void finish_jobs(Engine& engine, std::vector<CacheJob*> waiting, Refusals refusals,
                 const std::function<void()>& poll);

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
