#pragma once

#include "overlay/steps/step.h"

namespace graftfs {

// The JSON value of `node`, with every `{$ref}`, `{$path}` and `{$text}` in it resolved.
Json resolve_value(const Node& node, StepContext& context);

}  // namespace graftfs
