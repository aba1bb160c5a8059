#include "fs/batch/warm.h"

#include <algorithm>

#include "fs/batch/cache_job.h"

namespace graftfs {
namespace {

// Largest first, each to the part with least so far. It depends on the plan alone, so every
// host agrees.
std::vector<CacheJob*> share_of(std::vector<CacheJob>& jobs, const WarmOptions& options) {
  std::ranges::stable_sort(jobs, std::greater(),
                           [](const CacheJob& job) { return job.file->size; });
  std::vector<uint64_t> loads(options.parts);
  std::vector<CacheJob*> share;
  for (CacheJob& job : jobs) {
    const auto lightest = std::ranges::min_element(loads);
    *lightest += job.file->size;
    if (lightest - loads.begin() == options.part) share.push_back(&job);
  }
  std::ranges::sort(share, {}, &CacheJob::path);
  return share;
}

}  // namespace

std::vector<WarmedFile> warm_cache(Engine& engine, const Plan& plan, const WarmOptions& options) {
  Cache& cache = *engine.cache;
  if (cache.is_off()) fail("the cache is off, so there is nothing to warm");
  // Every part holds every file, so that none evicts what another has finished.
  std::vector<CacheJob> jobs;
  std::set<Digest> seen;
  for (const View& view : plan.views)
    for (const ViewFilePtr& file : view.files)
      if ((options.copies ? file->is_composed() : file->computed()) &&
          seen.insert(file->digest).second)
        jobs.emplace_back(cache, view.path_of(*file), file);
  const std::vector<CacheJob*> share = share_of(jobs, options);
  warn_of_passing_identity(share);
  std::vector<WarmedFile> warmed;
  warmed.reserve(share.size());
  for (const CacheJob* job : share) warmed.push_back({job->path, job->file->size, job->is_done()});
  finish_jobs(engine, share, Refusals::Throw, [] {});
  return warmed;
}

}  // namespace graftfs
