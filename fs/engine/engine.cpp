#include "fs/engine/engine.h"

#include <algorithm>

namespace graftfs {

// A piece enters `read_` before it leaves `unread_`, so looking in this order cannot miss it.
Piece PieceMemory::find(const Key& key) {
  const auto unread = unread_.find(key);
  return unread ? unread->piece : read_.find(key);
}

void PieceMemory::add(const Key& key, const Piece& piece) {
  const auto unread = std::make_shared<Unread>();
  unread->piece = piece;
  unread_.insert(key, unread, piece->size());
}

void PieceMemory::note_served(const Key& key, uint64_t bytes) {
  const auto unread = unread_.find(key);
  if (!unread || (unread->served += bytes) < unread->piece->size()) return;
  read_.insert(key, unread->piece, unread->piece->size());
  unread_.erase(key);
}

void PieceMemory::note_reader(uint64_t reader, Moment now) {
  constexpr auto kLongestPause = std::chrono::seconds(1);
  const std::lock_guard lock(mutex_);
  last_reads_[reader] = now;
  std::erase_if(last_reads_, [&](const auto& last) { return now - last.second > kLongestPause; });
}

uint64_t PieceMemory::prefetch_share() {
  const std::lock_guard lock(mutex_);
  return prefetch_bytes_ / std::max<size_t>(last_reads_.size(), 1);
}

std::optional<std::chrono::seconds> lazy_deadline(const std::vector<SourceSpan>& spans) {
  for (const SourceSpan& span : spans)
    if (const auto deadline = span.file->lazy_deadline()) return deadline;
  return std::nullopt;
}

Engine::Engine(std::shared_ptr<Cache> shared_cache, unsigned compute_threads, Purpose use)
    : cache(std::move(shared_cache)),
      purpose(use),
      budget(Machine::own(), compute_threads),
      compute("graftfs-compute", use == Purpose::Mount ? std::min(compute_threads, 16U) : 1,
              compute_threads, Workers::Tasks::Compute) {}

// Tasks hand work from pool to pool, so all must have ended before any pool does.
Engine::~Engine() {
  std::vector<Workers*> pools = stop_reading();
  pools.insert(pools.end(), {&writes.workers(), &background});
  for (Workers* pool : pools) {
    pool->stop();
    while (!pool->wait_until_idle(Moment::clock::now() + std::chrono::hours(1))) continue;
  }
}

IoQueue& Engine::disks(const std::vector<const SourceFile*>& sources) try {
  std::set<dev_t> devices;
  for (const SourceFile* source : sources) devices.insert(source->facts().device);
  const std::lock_guard lock(mutex_);
  if (stopped_) return network;
  if (!disks_.contains(devices))
    disks_.emplace(devices, std::make_unique<IoQueue>("graftfs-disk", budget.io_threads));
  return *disks_.at(devices);
} catch (const Error&) {
  return network;  // No thread can be started, and sharing one is better than failing.
}

void Engine::load(std::vector<SourceSpan> spans, std::shared_ptr<const void> owner, Urgency urgency,
                  Moment arrival, const IoQueue::Then& then) {
  // More than this may leave the page cache again before it is used.
  constexpr uint64_t kLongestPageIn = kGiB;
  if (spans.empty()) return then("");
  IoQueue& queue = disks(distinct_files(spans));
  const auto missing = std::make_shared<std::vector<SourceSpan>>();
  const auto page_in = [owner, missing, spans = std::move(spans)] {
    const SourceFile* checked = nullptr;
    for (const SourceSpan& span : spans) {
      const ByteRange range{span.offset, span.length};
      // Every read checks its source, which on NFS may mean asking the server.
      if (std::exchange(checked, span.file) != span.file) span.file->check_unchanged();
      if (span.file->lazy_deadline() && span.file->missing_bytes({range}) > 0)
        missing->push_back(span);
      if (span.length <= kLongestPageIn) span.file->page_in(range);
    }
  };
  const auto download = [owner = std::move(owner), missing] {
    for (const SourceSpan& span : *missing) span.file->fetch({span.offset, span.length});
  };
  queue.run(urgency, page_in, [=, this](const std::string& error) {
    const auto timeout = error.empty() ? lazy_deadline(*missing) : std::nullopt;
    if (!timeout) return then(error);
    if (arrival == Scheduler::kNoDeadline) return network.run(urgency, download, then);
    network.run(urgency, download, then,
                {{arrival + *timeout,
                  fmt::format("{}: the download did not arrive by the deadline of {} s",
                              missing->front().file->facts().label, timeout->count())}});
  });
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
  writes.catch_up(start + timeout / 2);
  const std::vector<Workers*> pools = stop_reading();
  // A task that is still running after a second may be stuck for ever, so it gets no longer.
  const Moment soon = std::min(start + timeout, Moment::clock::now() + std::chrono::seconds(1));
  const bool have_ended =
      std::ranges::all_of(pools, [&](Workers* pool) { return pool->wait_until_idle(soon); });
  if (!writes.workers().wait_until_idle(start + timeout)) return false;
  const bool has_published = janitor.finish(start + timeout);
  return background.wait_until_idle(start + timeout) && has_published && have_ended;
}

}  // namespace graftfs
