#pragma once

#include <sched.h>

#include <array>
#include <istream>

#include "base/threads.h"

namespace graftfs {

// Finds out how many cores this process can keep busy without taking one from anybody. For one
// thread at a time.
class SpareCores {
 public:
  // The kernel counts in hundredths of a second, so a shorter time would say little.
  static constexpr auto kPeriod = std::chrono::milliseconds(100);

  using Affinity = std::array<cpu_set_t, 8>;

  // Running totals over the cores that the process may use, in the kernel's ticks.
  struct Sample {
    unsigned cores = 0;
    double all = 0, unclaimed = 0, own = 0;
  };

  // `stat` has the text of /proc/stat. If `outranks_nice`, time at a low priority is unclaimed.
  static Sample read(std::istream& stat, const Affinity& affinity, bool outranks_nice);
  // `allowed` is the number of cores that the process has, after any CPU quota.
  static unsigned between(const Sample& earlier, const Sample& later, unsigned allowed);

  // What was spare during the last period.
  unsigned count();

 private:
  static Sample take_sample();

  Sample last_;
  Moment sampled_at_;
  unsigned count_ = 0;
};

}  // namespace graftfs
