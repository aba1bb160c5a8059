#pragma once

// The part of the `quantize` step that makes GGUF.

#include "overlay/dialect/gguf/mix.h"
#include "overlay/steps/step.h"

namespace graftfs {

Checkpoint quantize_to_gguf(Checkpoint model, const Mix& mix, const Node& arguments,
                            StepContext& context);

}  // namespace graftfs
