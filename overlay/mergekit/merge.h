#pragma once

#include "overlay/mergekit/token_rows.h"

namespace graftfs {

// Builds the model that a mergekit config describes. Like a step, it reads no weights.
Checkpoint merge_models(const Node& document, MergePool& pool, StepContext& context);

}  // namespace graftfs
