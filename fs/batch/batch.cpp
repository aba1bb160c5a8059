#include "fs/batch/batch.h"

#include <deque>

#include "fs/engine/work.h"

namespace graftfs {

void run_batch(Engine& engine, size_t count, size_t window,
               const std::function<WorkPtr(size_t)>& work_of,
               const std::function<void(size_t, const WorkResult&)>& take) {
  // Waking for every result would take a core from a compute thread each time.
  const size_t refill_at = std::max<size_t>(window / 2, engine.budget.threads + 1);

  std::mutex mutex;  // Guards the variables below. Never held while `work_of` or `take` runs.
  std::condition_variable taken;
  std::deque<std::pair<size_t, WorkResult>> results;  // The front one stays while it is taken.
  size_t under_way = 0, failed_at = count;
  std::exception_ptr failure;

  const auto accept = [&](size_t index, const WorkResult& result) {
    std::unique_lock lock(mutex);
    results.emplace_back(index, result);
    if (results.size() > 1) return;
    for (; !results.empty(); results.pop_front(), --under_way) {
      const auto& [next, its_result] = results.front();
      lock.unlock();
      std::exception_ptr thrown;
      try {
        take(next, its_result);
      } catch (...) {
        thrown = std::current_exception();
      }
      lock.lock();
      if (thrown && next < failed_at) std::tie(failed_at, failure) = std::pair(next, thrown);
      if (under_way <= refill_at) taken.notify_one();
    }
  };
  std::unique_lock lock(mutex);
  for (size_t index = 0; under_way > 0 || (index < count && !failure);) {
    if (index == count || failure || under_way == window) {
      if (taken.wait_for(lock, std::chrono::milliseconds(100)) == std::cv_status::no_timeout)
        continue;
      lock.unlock();
      engine.tick();
    } else {
      const size_t own = index++;
      ++under_way;
      lock.unlock();
      try {
        engine.scheduler.schedule(
            work_of(own), Urgency::Demand, Scheduler::kNoDeadline,
            [&accept, own](const WorkResult& result) { accept(own, result); });
      } catch (const std::exception& error) {
        accept(own, {.error = error.what()});
      }
    }
    lock.lock();
  }
  if (failure) std::rethrow_exception(failure);
}

void run_chunks(Engine& engine, const std::shared_ptr<CachedShard>& shard,
                const std::function<bool(size_t)>& is_wanted,
                const std::function<void(size_t, const Pieces&)>& take) {
  // This many bytes may wait in memory for a slow disk, beside the chunks that are being computed.
  constexpr uint64_t kBacklogBytes = 16 * kMiB;
  const ChunkMap& chunks = shard->chunks();
  std::vector<size_t> wanted;
  uint64_t largest = kBacklogBytes / 64;
  for (size_t index = 0; index < chunks.chunk_count(); ++index)
    if (is_wanted(index))
      largest = std::max(largest, chunks.chunk_bytes(wanted.emplace_back(index)));
  run_batch(
      engine, wanted.size(), engine.budget.threads + kBacklogBytes / largest,
      [&](size_t i) { return std::make_shared<ChunkWork>(shard, wanted[i]); },
      [&](size_t i, const WorkResult& result) {
        if (!result.error.empty()) throw Error(chunks.describe(wanted[i], result.error));
        take(wanted[i], result.pieces);
      });
}

void write_whole(Engine& engine, const ViewFilePtr& file, const File& out, const Advance& advance) {
  write_copies(*file, out, engine.budget.threads, advance);
  if (!file->computed()) return;
  const auto shard = std::make_shared<CachedShard>(*engine.cache, file);
  const ChunkMap& chunks = shard->chunks();
  run_chunks(
      engine, shard, [](size_t) { return true; },
      [&](size_t index, const Pieces& pieces) {
        const ChunkMap::Chunk chunk = chunks.chunk(index);
        for (size_t slot = 0; slot < pieces.size(); ++slot)
          out.write(chunks.piece_range(chunk, slot).offset, pieces[slot]->bytes());
        constexpr size_t kWritebackChunks = 64;
        if (index % kWritebackChunks == 0)
          start_writeback(out, 0, chunks.piece_range(chunk, 0).offset);
        advance(chunks.chunk_bytes(index));
      });
}

void copy_into_cache(Engine& engine, CacheEntry& entry, const ViewFilePtr& file,
                     const Advance& advance) {
  finish_in_cache(entry, file->size,
                  [&](const File& out) { write_whole(engine, file, out, advance); });
}

}  // namespace graftfs
