#pragma once

#include <string_view>

#include "overlay/steps/step.h"

namespace graftfs {

// The data of a tensor that arithmetic can read. Throws for any other.
const DataPtr& float_data(const Tensor& tensor);

using ConstantKernel = bool(Dtype dtype, ConstBytes in, float value, Bytes out);

// The whole of a step written `operation: {tensors, value}`.
Checkpoint apply_constant(std::string_view operation, ConstantKernel* kernel, Checkpoint model,
                          const Node& arguments, StepContext& context);

}  // namespace graftfs
