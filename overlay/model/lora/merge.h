#pragma once

#include <optional>

#include "overlay/tensor/tensor.h"

namespace graftfs {

// The delta is scale * B·A, with A as [rank, inputs] and B as [outputs, rank].
struct LoraDelta {
  Tensor a, b;
  float scale;
  bool transposed;   // The weight is [inputs, outputs].
  bool round_delta;  // Rounds it to the weight's dtype before adding. DoRA ignores this.
  // With DoRA, each output's vector is then scaled to this length.
  std::optional<Tensor> magnitude;
};

// Returns `weight` with the delta merged in. The shapes must agree.
Tensor merge_lora_weight(const Tensor& weight, const LoraDelta& delta);

// Returns bias + scale * change.
Tensor merge_lora_bias(const Tensor& bias, const Tensor& change, float scale);

}  // namespace graftfs
