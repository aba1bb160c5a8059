#include "fs/engine/warm.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <thread>

#include "base/parallel.h"
#include "base/progress.h"
#include "base/text.h"
#include "fs/engine/batch.h"
#include "fs/engine/materialize.h"

namespace graftfs {
namespace {

struct WarmJob {
  std::string path;
  ViewFilePtr file;
  std::shared_ptr<CachedShard> shard;
};

// Largest first, each to the part with least so far. It depends on the plan alone, so every
// host agrees.
std::vector<const WarmJob*> share_of(std::vector<WarmJob>& jobs, const WarmOptions& options) {
  std::ranges::stable_sort(jobs, std::greater(), [](const WarmJob& job) { return job.file->size; });
  std::vector<uint64_t> loads(options.parts);
  std::vector<const WarmJob*> share;
  for (const WarmJob& job : jobs) {
    const auto lightest = std::ranges::min_element(loads);
    *lightest += job.file->size;
    if (lightest - loads.begin() == options.part) share.push_back(&job);
  }
  std::ranges::sort(share, {}, &WarmJob::path);
  return share;
}

// The file is closed again, since there may be more shards than descriptors.
bool is_done(const WarmJob* job) {
  const bool is_finished = job->shard->find_finished() != nullptr;
  job->shard->close_finished();
  return is_finished;
}

void warn_of_passing_identity(const std::vector<WarmJob>& jobs) {
  for (const WarmJob& job : jobs) {
    for (const SourceFile* source : job.file->sources()) {
      if (!source->facts().ends_with_mount) continue;
      return spdlog::warn(
          "{}: on this file system a file's identity lasts only until the next remount, so other "
          "hosts, containers and later mounts will not use what is warmed; pin the source",
          source->facts().label);
    }
  }
}

[[noreturn]] void refuse_for_room(const WarmJob& job, const Cache& cache) {
  fail("{}: cannot store its {} in the cache {}; raise --cache-size or free some disk", job.path,
       human_size(job.file->size), cache.root().native());
}

// Does nothing while another process is writing the file.
void try_to_finish(Engine& engine, const WarmJob& job, const Advance& advance) {
  Cache& cache = *engine.cache;
  CachedShard& shard = *job.shard;
  if (!cache.is_writable())
    fail("{}: the cache cannot be written; choose another with --cache", cache.root().native());
  if (shard.entry() == nullptr) refuse_for_room(job, cache);
  if (!job.file->computed()) {
    clone_into_cache(cache, shard, job.path);
    if (!shard.entry()->try_lock()) return;
    if (!shard.find_finished()) {
      if (!shard.may_add()) fail("{}: its copy has just left the cache; warm it again", job.path);
      if (!shard.entry()->reserve(job.file->size)) refuse_for_room(job, cache);
      copy_into_cache(engine, *shard.entry(), job.file, advance);
    }
    return shard.entry()->unlock();
  }
  const CachedShard::Claim claim = shard.claim();
  if (claim == CachedShard::Claim::NoRoom) refuse_for_room(job, cache);
  if (claim != CachedShard::Claim::Writing) return;
  const auto is_missing = [&](size_t index) { return !shard.has(index); };
  run_chunks(engine, job.shard, is_missing, [&](size_t index, const Pieces& pieces) {
    if (!shard.store(index, pieces)) refuse_for_room(job, cache);
    advance(shard.chunks().chunk_bytes(index));
  });
  shard.publish_or_release(true, engine.budget.threads);
}

}  // namespace

std::vector<WarmedFile> warm_cache(Engine& engine, const Plan& plan, const WarmOptions& options) {
  Cache& cache = *engine.cache;
  if (cache.is_off()) fail("the cache is off, so there is nothing to warm");
  // Every part holds every file, so that none evicts what another has finished.
  std::vector<WarmJob> jobs;
  std::set<Digest> seen;
  for (const View& view : plan.views) {
    for (const ViewFilePtr& file : view.files) {
      if (!(options.copies ? file->is_composed() : file->computed()) ||
          !seen.insert(file->digest).second)
        continue;
      const std::string path = view.path_of(*file);
      jobs.push_back({path, file, std::make_shared<CachedShard>(&cache, file, path)});
    }
  }
  warn_of_passing_identity(jobs);
  std::vector<const WarmJob*> waiting = share_of(jobs, options);
  std::vector<WarmedFile> warmed;
  uint64_t total = 0;
  for (const WarmJob* job : waiting) {
    warmed.push_back({job->path, job->file->size, is_done(job)});
    if (!warmed.back().was_cached) total += job->file->cached_size() - job->shard->stored_bytes();
  }

  Progress progress("warming", total);
  constexpr uint64_t kRoundsBeforeNotice = 50;
  for (uint64_t round = 0; std::erase_if(waiting, is_done), !waiting.empty(); ++round) {
    if (round == kRoundsBeforeNotice)
      spdlog::info("waiting for another process that is writing {}", waiting.front()->path);
    if (round > 0) std::this_thread::sleep_for(std::chrono::milliseconds(100));
    // One file takes one writer at a time, and ends with a sync that needs no core.
    parallel_for(waiting.size(), engine.budget.shards_at_once, [&](size_t i) {
      try_to_finish(engine, *waiting[i], [&](uint64_t bytes) { progress.advance(bytes); });
      waiting[i]->shard->close_finished();
    });
  }
  engine.stop(std::chrono::seconds(20));  // The last reductions are still to be written.
  return warmed;
}

}  // namespace graftfs
