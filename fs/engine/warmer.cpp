#include "fs/engine/warmer.h"

#include <algorithm>

#include "base/log.h"
#include "fs/cache/cache.h"

namespace graftfs {

// The work on one list of files. Its chunks may end after the warmer has.
struct Warmer::Round {
  void end() {
    const std::lock_guard lock(mutex);
    is_over = true;
    changed.notify_all();
  }

  void note_done(const void* file, const std::string& error) {
    // The reader that comes to this chunk gets the error, and reports it.
    if (!error.empty()) logger().debug("not computed ahead: {}", error);
    {
      const std::lock_guard lock(mutex);
      --under_way;
      if (!error.empty()) failed.insert(file);
    }
    changed.notify_all();
  }

  bool has_failed(const void* file) {
    const std::lock_guard lock(mutex);
    return failed.contains(file);
  }

  // False if the round is over.
  bool pause(std::chrono::milliseconds time) {
    std::unique_lock lock(mutex);
    return !changed.wait_for(lock, time, [&] { return is_over.load(); });
  }

  std::mutex mutex;  // Held to change any of these.
  std::condition_variable changed;
  std::atomic<bool> is_over = false;
  unsigned under_way = 0;  // Chunks that are being computed or written.
  std::set<const void*> failed;
};

Warmer::Warmer(Engine& engine, std::function<unsigned()> count_spare)
    : engine_(engine),
      count_spare_(count_spare ? std::move(count_spare) : [this] { return spare_.count(); }) {}

void Warmer::fill(Files files) {
  const std::lock_guard lock(mutex_);
  if (round_) round_->end();
  if (files.empty()) return;
  round_ = std::make_shared<Round>();
  worker_.submit(Urgency::Demand,
                 [this, round = round_, files = std::move(files)] { fill_all(round, files); });
}

void Warmer::stop() {
  worker_.stop();
  fill({});
}

void Warmer::fill_all(const std::shared_ptr<Round>& round, Files files) {
  constexpr auto kPauseForOtherWriters = std::chrono::milliseconds(250);
  if (!engine_.cache->is_writable()) return;
  do {
    Files busy;
    for (const auto& weak : files)
      if (const auto file = weak.lock(); file && !round->is_over && !try_to_fill(round, *file))
        busy.push_back(weak);
    files = std::move(busy);
  } while (!files.empty() && round->pause(kPauseForOtherWriters));
}

bool Warmer::try_to_fill(const std::shared_ptr<Round>& round, FileReader& file) {
  const auto is_lazy = [](const SourceFile* source) { return source->lazy_deadline().has_value(); };
  if (std::ranges::any_of(file.sources(), is_lazy)) return true;
  CachedShard& shard = file.cached();
  CachedShard::Claim claim = file.claim_ahead();
  for (size_t index = 0;
       claim == CachedShard::Claim::Writing && index < shard.chunks().chunk_count(); ++index) {
    if (shard.has(index)) continue;
    if (!wait_for_turn(*round, shard) || round->has_failed(&file)) return true;
    // During the wait, a write may have failed, or the janitor may have let another process write.
    if (shard.state() == CachedShard::State::Reading) claim = file.claim_ahead();
    if (claim != CachedShard::Claim::Writing || shard.has(index)) continue;
    const auto bytes =
        std::max(static_cast<int64_t>(shard.chunks().chunk_bytes(index)), kTrickleBytes / 64);
    next_trickle_ = Moment::clock::now() + SpareCores::kPeriod * bytes / kTrickleBytes;
    {
      const std::lock_guard lock(round->mutex);
      ++round->under_way;
    }
    file.compute_ahead(
        index, [round, key = &file](const std::string& error) { round->note_done(key, error); });
  }
  return claim != CachedShard::Claim::Busy;
}

// With no core to spare, a trickle goes on, so that the cache fills in the end. But
// that would keep the writer's lock, so it is not done while another process may be waiting for it.
bool Warmer::wait_for_turn(Round& round, const CachedShard& shard) {
  for (;;) {
    const unsigned spare = std::min(count_spare_(), engine_.budget.threads);
    const unsigned width = std::max(spare, 1U);
    if (spare == 0 && engine_.cache->is_used_elsewhere(shard.key()))
      next_trickle_ = Moment::clock::now() + SpareCores::kPeriod;
    engine_.compute.set_spare_threads(width);
    const auto has_room = [&] { return round.under_way < width; };
    std::unique_lock lock(round.mutex);
    round.changed.wait_for(lock, SpareCores::kPeriod, [&] { return round.is_over || has_room(); });
    if (round.is_over) return false;
    if (!has_room()) continue;
    Moment due = engine_.last_read.load() + kQuietTime;
    if (spare == 0) due = std::max(due, next_trickle_);
    const Moment now = Moment::clock::now();
    if (now >= due) return true;
    round.changed.wait_until(lock, std::min(due, now + SpareCores::kPeriod),
                             [&] { return round.is_over.load(); });
  }
}

}  // namespace graftfs
