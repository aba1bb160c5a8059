#include "fs/batch/warm.h"

#include <algorithm>
#include <thread>

#include "base/log.h"
#include "base/parallel.h"
#include "base/progress.h"
#include "base/text.h"

namespace graftfs {
namespace {

class CacheRefusal : public Error {
 public:
  CacheRefusal(CacheJob& of, const std::string& message) : Error(message), job(&of) {}

  CacheJob* job;
};

// The entry of a mixed file lacks its copies, so all its bytes need a copy entry of their own.
ViewFilePtr as_one_copy(const ViewFile& mixed) {
  const auto whole = std::make_shared<ViewFile>(mixed);
  whole->digest = Hasher().add("whole").add(mixed.digest).finish();
  whole->jobs.clear();
  whole->copied_bytes = 0;
  return whole;
}

[[noreturn]] void refuse_for_room(CacheJob& job, const Cache& cache) {
  throw CacheRefusal(
      job,
      fmt::format("{}: cannot store its {} in the cache {}; raise --cache-size or free some disk",
                  job.path, human_size(job.file->size), cache.root().native()));
}

// Finishes a copy, or claims a computed file and returns true. Does nothing while another process
// is writing the file.
bool try_to_start(Engine& engine, CacheJob& job, const Advance& advance) {
  Cache& cache = *engine.cache;
  CachedShard& shard = *job.shard;
  if (!cache.is_writable())
    throw CacheRefusal(job,
                       fmt::format("{}: the cache cannot be written; choose another with --cache",
                                   cache.root().native()));
  if (shard.entry() == nullptr) refuse_for_room(job, cache);
  if (!shard.chunks().file().computed()) {
    if (!job.file->computed()) clone_into_cache(cache, shard, job.path);
    if (!shard.entry()->try_lock()) return false;
    if (!shard.find_finished()) {
      if (!shard.may_add()) fail("{}: its copy has just left the cache; try again", job.path);
      if (!shard.entry()->reserve(job.file->size)) {
        shard.entry()->unlock();
        refuse_for_room(job, cache);
      }
      copy_into_cache(engine, *shard.entry(), job.file, advance);
    }
    shard.entry()->unlock();
    return false;
  }
  const CachedShard::Claim claim = shard.claim();
  if (claim == CachedShard::Claim::NoRoom) refuse_for_room(job, cache);
  return claim == CachedShard::Claim::Writing;
}

// The files share their reads. If one is refused halfway, the next round goes on with the others.
void try_to_finish(Engine& engine, const std::vector<CacheJob*>& group, Refusals refusals,
                   const Advance& advance) {
  const auto attempt = [&](const std::function<void()>& work) {
    try {
      work();
    } catch (const CacheRefusal& refusal) {
      if (refusals == Refusals::Throw) throw;
      refusal.job->refusal = refusal.what();
    }
  };
  std::vector<CacheJob*> claimed;
  std::vector<std::shared_ptr<CachedShard>> shards;
  for (CacheJob* job : group)
    attempt([&] {
      if (try_to_start(engine, *job, advance)) shards.push_back(claimed.emplace_back(job)->shard);
    });
  attempt([&] {
    run_chunks(
        engine, shards, [&](FileChunk chunk) { return !shards[chunk.file]->has(chunk.index); },
        [&](FileChunk chunk, const Pieces& pieces) {
          CachedShard& shard = *shards[chunk.file];
          if (!shard.store(chunk.index, pieces))
            refuse_for_room(*claimed[chunk.file], *engine.cache);
          advance(shard.chunks().chunk_bytes(chunk.index));
        });
  });
  for (const auto& shard : shards) shard->publish_or_release(true, engine.budget.threads);
  for (const CacheJob* job : group) job->shard->close_finished();
}

// Gives each file, largest first, to the part that has least so far. This depends on the plan
// alone, so every host agrees.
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

CacheJob::CacheJob(Cache& cache, std::string label, ViewFilePtr of, Holds holds)
    : path(std::move(label)),
      file(std::move(of)),
      shard(std::make_shared<CachedShard>(
          &cache, holds == Holds::EveryByte && file->is_mixed() ? as_one_copy(*file) : file,
          path)) {}

// The file is closed again, since there may be more shards than descriptors.
bool CacheJob::is_done() const {
  const bool is_finished = shard->check_finished(Budget::own().threads) != nullptr;
  shard->close_finished();
  return is_finished;
}

void warn_of_passing_identity(const std::vector<CacheJob*>& jobs) {
  for (const CacheJob* job : jobs) {
    for (const SourceFile* source : job->file->sources()) {
      if (!source->facts().ends_with_mount) continue;
      return logger().warn(
          "{}: on this file system a file's identity lasts only until the next remount, so other "
          "hosts, containers and later mounts will not use what is warmed; pin the source",
          source->facts().label);
    }
  }
}

void finish_jobs(Engine& engine, std::vector<CacheJob*> waiting, Refusals refusals,
                 const std::function<void()>& poll) {
  const auto is_over = [](const CacheJob* job) { return !job->refusal.empty() || job->is_done(); };
  std::erase_if(waiting, is_over);
  uint64_t total = 0;
  for (const CacheJob* job : waiting)
    total += job->shard->chunks().file().cached_size() - job->shard->stored_bytes();
  Progress progress("warming", total);
  const Advance advance = [&](uint64_t bytes) {
    poll();
    progress.advance(bytes);
  };
  constexpr uint64_t kRoundsBeforeNotice = 50;
  for (uint64_t round = 0; !waiting.empty(); ++round, std::erase_if(waiting, is_over)) {
    poll();
    if (round == kRoundsBeforeNotice)
      logger().info("waiting for another process that is writing {}", waiting.front()->path);
    if (round > 0) std::this_thread::sleep_for(std::chrono::milliseconds(100));
    std::vector<ViewFilePtr> files(waiting.size());
    std::ranges::transform(waiting, files.begin(), &CacheJob::file);
    const std::vector<std::vector<size_t>> groups = groups_sharing_reads(files);
    // One group takes one writer at a time, and ends with a sync that needs no core.
    parallel_for(groups.size(), engine.budget.shards_at_once, [&](size_t i) {
      std::vector<CacheJob*> group;
      for (const size_t member : groups[i]) group.push_back(waiting[member]);
      try_to_finish(engine, group, refusals, advance);
    });
  }
  engine.stop(std::chrono::seconds(20));  // The last reductions are still to be written.
}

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
