#pragma once

// What one model of a blend has and another lacks.

#include <vector>

#include "overlay/steps/step.h"

namespace graftfs {

// Gives a tied partner a head of its own, and the model too if the partner is not tied.
void match_ties(Checkpoint& model, Checkpoint& partner, const std::vector<Pattern>& wanted,
                StepContext& context);

// Warns of the partner's tensors and weight files that a blend leaves out.
void warn_of_unblended(const Checkpoint& model, const Checkpoint& partner,
                       const std::vector<Pattern>& wanted, const Node& source,
                       StepContext& context);

}  // namespace graftfs
