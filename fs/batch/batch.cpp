#include "fs/batch/batch.h"

#include <deque>

#include "base/progress.h"
#include "fs/engine/work.h"

namespace graftfs {
namespace {

class ShareWork final : public Work {
 public:
  // The share lives until the batch has ended, and no lookup or deadline leaves a call running.
  explicit ShareWork(const StreamWork& share) : Work({&share, 0}), share_(share) {}

  Needs needs() const override {
    Needs all;
    share_.collect(all);
    return all;
  }

  Pieces compute() override {
    share_.run();
    return {};
  }

 private:
  const StreamWork& share_;
};

}  // namespace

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
        accept(own, {.error = describe(error)});
      }
    }
    lock.lock();
  }
  if (failure) std::rethrow_exception(failure);
}

void run_stream_work(const std::string& label, const std::vector<StreamWork>& work,
                     Engine& engine) {
  constexpr uint64_t kStreamBudget = 128 * kMiB;
  uint64_t total = 0, memory = 1;
  for (const StreamWork& share : work) {
    total += share.bytes;
    memory = std::max(memory, share.memory);
  }
  Progress progress(label, total);
  run_batch(
      engine, work.size(),
      std::clamp<uint64_t>(kStreamBudget / memory, 1, 2 * engine.budget.threads),
      [&](size_t i) { return std::make_shared<ShareWork>(work[i]); },
      [&](size_t i, const WorkResult& result) {
        if (!result.error.empty()) fail("{}: {}", work[i].tensor, result.error);
        progress.advance(work[i].bytes);
      });
}

void run_chunks(Engine& engine, const std::vector<std::shared_ptr<CachedShard>>& shards,
                const std::function<bool(FileChunk)>& is_wanted,
                const std::function<void(FileChunk, const Pieces&)>& take) {
  // This many bytes may wait in memory for a slow disk, beside the chunks that are being computed.
  constexpr uint64_t kBacklogBytes = 16 * kMiB;
  std::vector<const ChunkMap*> maps;
  maps.reserve(shards.size());
  for (const auto& shard : shards) maps.push_back(&shard->chunks());
  const ChunkOrder order = order_for_shared_reads(maps, is_wanted);
  uint64_t largest = kBacklogBytes / 64;
  for (const FileChunk chunk : order.chunks)
    largest = std::max(largest, maps[chunk.file]->chunk_bytes(chunk.index));
  run_batch(
      engine, order.count(), engine.budget.threads + kBacklogBytes / largest,
      [&](size_t i) {
        const FileChunk first = order.twins(i).front();
        return std::make_shared<ChunkWork>(shards[first.file], first.index);
      },
      [&](size_t i, const WorkResult& result) {
        for (const FileChunk chunk : order.twins(i)) {
          if (!result.error.empty())
            throw Error(maps[chunk.file]->describe(chunk.index, result.error));
          take(chunk, result.pieces);
        }
      });
}

void write_whole(Engine& engine, std::span<const ViewFilePtr> files, std::span<const File> outs,
                 const Advance& advance) {
  std::vector<std::shared_ptr<CachedShard>> shards;
  std::vector<const File*> places;
  for (size_t i = 0; i < files.size(); ++i) {
    write_copies(*files[i], outs[i], engine.budget.threads, advance);
    if (!files[i]->computed()) continue;
    shards.push_back(std::make_shared<CachedShard>(*engine.cache, files[i]));
    places.push_back(&outs[i]);
  }
  run_chunks(
      engine, shards, [](FileChunk) { return true; },
      [&](FileChunk done, const Pieces& pieces) {
        const ChunkMap& chunks = shards[done.file]->chunks();
        const File& out = *places[done.file];
        const ChunkMap::Chunk chunk = chunks.chunk(done.index);
        for (size_t slot = 0; slot < pieces.size(); ++slot)
          out.write(chunks.piece_range(chunk, slot).offset, pieces[slot]->bytes());
        constexpr size_t kWritebackChunks = 64;
        if (done.index % kWritebackChunks == 0)
          start_writeback(out, 0, chunks.piece_range(chunk, 0).offset);
        advance(chunks.chunk_bytes(done.index));
      });
}

void copy_into_cache(Engine& engine, CacheEntry& entry, const ViewFilePtr& file,
                     const Advance& advance) {
  finish_in_cache(entry, file->size, [&](const File& out) {
    write_whole(engine, {&file, 1}, {&out, 1}, advance);
  });
}

}  // namespace graftfs
