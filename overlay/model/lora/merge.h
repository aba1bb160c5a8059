#pragma once

#include <optional>

#include "overlay/tensor/tensor.h"

namespace graftfs {

// scale * B·A, with A as [rank, inputs] and B as [outputs, rank].
struct LoraDelta {
  Tensor a, b;
  float scale;
  bool transposed;   // The weight is [inputs, outputs].
  bool round_delta;  // To the weight's dtype, before it is added. DoRA never does.
  // DoRA: each output's vector is then scaled to this length.
  std::optional<Tensor> magnitude;
};

// `weight` with the delta merged in. The shapes must agree.
Tensor merge_lora_weight(const Tensor& weight, const LoraDelta& delta);

// bias + scale * change.
Tensor merge_lora_bias(const Tensor& bias, const Tensor& change, float scale);

}  // namespace graftfs
