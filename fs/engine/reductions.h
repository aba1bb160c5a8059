#pragma once

#include <map>

#include "base/workers.h"
#include "overlay/tensor/job.h"

namespace graftfs {

// `needs` with the inputs of its reductions that are not ready, and with only such reductions.
// Each comes after those that its own inputs need.
Needs with_unready_reductions(Needs needs);

// Lets a chunk wait for reductions without holding a worker. Thread-safe.
class ReductionQueue {
 public:
  // Told of each reduction that this caller has computed.
  using Keep = std::function<void(const Reduction& reduction)>;
  // Called once, with an empty error if all are ready.
  using Then = std::function<void(const std::string& error)>;

  explicit ReductionQueue(Workers& workers) : workers_(workers) {}

  // Computes on this thread, in order, those that nobody is computing. If another worker is at one,
  // this returns at once and `then` is called later.
  void after(const std::vector<const Reduction*>& needed, Urgency urgency, const Keep& keep,
             const Then& then);

 private:
  Workers& workers_;
  std::mutex mutex_;
  std::map<const Reduction*, std::vector<Then>> running_;
};

}  // namespace graftfs
