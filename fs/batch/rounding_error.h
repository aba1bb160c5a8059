#pragma once

#include "fs/engine/engine.h"
#include "overlay/plan/plan.h"

namespace graftfs {

// Estimates from a fixed sample of rows how far each view's matrices are from those of `original`,
// which they were quantized from: the root mean square of each row's error over its length, with
// the columns weighted by an imatrix if it has one. Every view must have kept its tensors.
//
// A global scale is fitted to the sample, so nothing may read these views afterwards.
std::vector<double> sampled_errors(const std::vector<const View*>& views, const View& original,
                                   Engine& engine);

}  // namespace graftfs
