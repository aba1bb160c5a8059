#pragma once

#include "overlay/steps/step.h"

namespace graftfs {

// Sets the keys of a view's `output.metadata`, and drops those that are null.
void edit_gguf_keys(const Node& metadata, GgufModel& gguf, StepContext& context);

}  // namespace graftfs
