#pragma once

#include "overlay/model/checkpoint.h"

namespace graftfs {

// Tells whose fault a finding is, since that decides how grave it is. What the source had, or the
// recipe asked for, is a warning. What graftfs worked out itself is refused.
class Blame {
 public:
  // Takes note of what a step did, and of what it reported. `before` has no tensors.
  void after_step(std::string_view step, const std::string& place, Checkpoint before,
                  const TensorSnapshot& tensors_before, const Checkpoint& after,
                  Diagnostics& reported);

  // Grades what the checks found in the finished view.
  void settle(Diagnostics& found) const;

 private:
  bool keeps_a_part_ = false;
  // What steps broke, each with its step's place. A later step may mend it.
  std::vector<Diagnostic> caused_;
};

}  // namespace graftfs
