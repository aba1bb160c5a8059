#include "fs/engine/reductions.h"

#include <set>
#include <utility>

namespace graftfs {
namespace {

void add_if_unready(const Reduction* reduction, std::set<const Reduction*>& seen, Needs& all) {
  if (reduction->ready() || !seen.insert(reduction).second) return;
  Needs own;
  for (const DataPtr& input : reduction->inputs()) input->collect(0, input->size(), own);
  for (const Reduction* inner : own.reductions) add_if_unready(inner, seen, all);
  all.spans.insert(all.spans.end(), own.spans.begin(), own.spans.end());
  all.reductions.push_back(reduction);
}

}  // namespace

Needs with_unready_reductions(Needs needs) {
  std::set<const Reduction*> seen;
  for (const Reduction* reduction : std::exchange(needs.reductions, {}))
    add_if_unready(reduction, seen, needs);
  return needs;
}

void ReductionQueue::after(const std::vector<const Reduction*>& needed, Urgency urgency,
                           const Keep& keep, const Then& then) {
  for (const Reduction* next : needed) {
    {
      const std::lock_guard lock(mutex_);
      if (next->ready()) continue;
      if (const auto [running, is_new] = running_.try_emplace(next); !is_new) {
        running->second.emplace_back([=, this](const std::string& error) {
          if (!error.empty()) return then(error);
          workers_.submit(urgency, [=, this] { after(needed, urgency, keep, then); });
        });
        return;
      }
    }
    std::string error;
    try {
      next->value();
      keep(*next);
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
