#pragma once

#include "overlay/steps/step.h"

namespace graftfs {

// The JSON value of `node`, with every `{$ref}` and `{$path}` in it resolved.
Json resolve_value(const Node& node, StepContext& context);

}  // namespace graftfs
