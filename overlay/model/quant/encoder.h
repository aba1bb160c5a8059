#pragma once

#include "overlay/tensor/job.h"
#include "overlay/tensor/tensor.h"

namespace graftfs {

// The largest magnitude in some plain weights of one dtype, as one F32.
ReductionPtr largest_magnitude_of(const std::vector<Tensor>& weights);

// Returns `like` with a global scale that suits values up to `magnitude`, for `encode_like`, which
// keeps the one that it finds.
Tensor with_global_scale_for(const Tensor& like, const ReductionPtr& magnitude);

}  // namespace graftfs
