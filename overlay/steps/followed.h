#pragma once

#include "overlay/steps/step.h"

namespace graftfs {

// Applies a step, and adds it to the result's ancestry so that an imatrix can follow the weights.
Checkpoint apply_followed(const Step& step, Checkpoint model, const Node& arguments,
                          StepContext& context);

}  // namespace graftfs
