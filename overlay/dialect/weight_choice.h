#pragma once

#include <string>
#include <vector>

#include "codec/scheme.h"
#include "overlay/model/layout/model_layout.h"
#include "overlay/steps/step.h"

namespace graftfs {

// The weights that a `quantize` step takes, in name order. Reports those that it leaves alone,
// and throws for a choice that no loader would read.
std::vector<std::string> choose_weights(Checkpoint& model, const Architecture& architecture,
                                        const Scheme::Facts& scheme, const Node& arguments,
                                        StepContext& context);

}  // namespace graftfs
