#include "fs/engine/engine.h"

#include <algorithm>

namespace graftfs {

Engine::Engine(std::shared_ptr<Cache> shared_cache, unsigned threads)
    : cache(std::move(shared_cache)), compute("graftfs-compute", threads, threads) {}

// Tasks hand work from pool to pool, so all must have ended before any pool does.
Engine::~Engine() {
  std::vector<Workers*> pools = stop_reading();
  pools.insert(pools.end(), {&writes.workers(), &background});
  for (Workers* pool : pools) {
    pool->stop();
    while (!pool->wait_until_idle(Moment::clock::now() + std::chrono::hours(1))) continue;
  }
}

IoQueue& Engine::disks(const std::set<dev_t>& devices) try {
  constexpr unsigned kThreads = 16;
  const std::lock_guard lock(mutex_);
  if (stopped_) return network;
  if (!disks_.contains(devices))
    disks_.emplace(devices, std::make_unique<IoQueue>("graftfs-disk", kThreads));
  return *disks_.at(devices);
} catch (const Error&) {
  return network;  // No thread can be started, and sharing one is better than failing.
}

std::vector<IoQueue*> Engine::queues() {
  std::vector<IoQueue*> all{&cache_reads, &cache_upkeep, &network};
  const std::lock_guard lock(mutex_);
  for (const auto& [devices, queue] : disks_) all.push_back(queue.get());
  return all;
}

void Engine::tick() {
  const Moment now = Moment::clock::now();
  for (IoQueue* queue : queues()) queue->expire(now);
  writes.tick(now);
}

std::vector<Workers*> Engine::stop_reading() {
  {
    const std::lock_guard lock(mutex_);
    stopped_ = true;
  }
  std::vector<Workers*> pools{&compute};
  for (IoQueue* queue : queues()) pools.push_back(&queue->workers());
  for (Workers* pool : pools) pool->stop();
  return pools;
}

bool Engine::stop(std::chrono::milliseconds timeout) {
  const Moment start = Moment::clock::now();
  const std::vector<Workers*> pools = stop_reading();
  // What these are still doing after a moment, they may be doing for ever.
  const bool have_ended = std::ranges::all_of(pools, [&](Workers* pool) {
    return pool->wait_until_idle(start +
                                 std::min<Moment::duration>(timeout, std::chrono::seconds(1)));
  });
  return writes.workers().wait_until_idle(start + timeout) && janitor.finish(start + timeout) &&
         background.wait_until_idle(start + timeout) && have_ended;
}

}  // namespace graftfs
