#pragma once

#include "overlay/tensor/job.h"
#include "overlay/tensor/tensor.h"

namespace graftfs {

// Cuts a pass at the ends of matrices, which are `units` long. `kernel` gets each part, with the
// `count` F32 that the job's second input has for that matrix, or ones if there is no such input.
using MatrixKernel =
    std::function<bool(ConstBytes in, std::span<const Bytes> out, std::span<const float>)>;
bool run_by_matrix(const Pass& pass, uint64_t units, size_t count, const MatrixKernel& kernel);

// The largest magnitude in some plain weights of one dtype, as one F32.
ReductionPtr largest_magnitude_of(const std::vector<Tensor>& weights);

// Returns `like` with a global scale that suits values up to `magnitude`, for `encode_like`, which
// keeps the one that it finds.
Tensor with_global_scale_for(const Tensor& like, const ReductionPtr& magnitude);

}  // namespace graftfs
