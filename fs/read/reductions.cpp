#include "fs/read/reductions.h"

namespace graftfs {

void settle_reduction(const Reduction& reduction, CachedShard& shard) {
  if (!reduction.ready()) shard.restore_reduction(reduction);
  if (reduction.ready()) return;
  reduction.value();
  shard.store_reduction(reduction);
}

void ReductionQueue::after(std::vector<const Reduction*> needed,
                           const std::shared_ptr<CachedShard>& shard, Urgency urgency,
                           const Then& then) {
  // A reduction's inputs may need reductions of their own, which go first.
  std::set<const Reduction*> opened;
  while (!needed.empty()) {
    const Reduction* next = needed.back();
    if (!next->ready() && opened.insert(next).second) {
      Needs inner;
      for (const DataPtr& input : next->inputs()) input->collect(0, input->size(), inner);
      needed.insert(needed.end(), inner.reductions.begin(), inner.reductions.end());
      continue;
    }
    needed.pop_back();
    if (next->ready()) continue;
    {
      const std::lock_guard lock(mutex_);
      if (const auto [running, is_new] = running_.try_emplace(next); !is_new) {
        running->second.emplace_back([=, this](const std::string& error) {
          if (!error.empty()) return then(error);
          workers_.submit(urgency, [=, this] { after(needed, shard, urgency, then); });
        });
        return;
      }
    }
    std::string error;
    try {
      settle_reduction(*next, *shard);
    } catch (const std::exception& failure) {
      error = failure.what();
    }
    std::unique_lock lock(mutex_);
    const std::vector<Then> waiting = std::move(running_.extract(next).mapped());
    lock.unlock();
    for (const Then& resume : waiting) resume(error);
    if (!error.empty()) return then(error);
  }
  then("");
}

}  // namespace graftfs
