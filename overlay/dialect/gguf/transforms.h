#pragma once

#include "overlay/dialect/gguf/settings.h"
#include "overlay/model/checkpoint.h"

namespace graftfs {

struct TransformContext {
  const ModelSettings& settings;
  const GgufModel& gguf;
};

// Changes a tensor in the way that the architecture table calls `name`.
Tensor transformed(std::string_view name, const Tensor& tensor, const TransformContext& context);

}  // namespace graftfs
