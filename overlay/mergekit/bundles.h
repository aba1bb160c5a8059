#pragma once

// mergekit works on tensors as transformers holds them, where the experts of a layer are stacked.
// Their angles and thresholds are then those of the stack, however they are stored.

#include "overlay/mergekit/settings.h"
#include "overlay/model/architecture.h"

namespace graftfs {

// Stored tensors of one shape and dtype that are merged as one, in order. Most are alone.
using MergeBundle = std::vector<std::string>;

std::vector<MergeBundle> bundles_of(const Tensors& tensors, const Architecture& architecture);

// The stack's name for an expert. For any other tensor, its own and the one in memory.
FilterNames filter_names(std::string_view name, const Architecture& architecture);

// One tensor for each name of the bundle, as the one that mergekit sees; and the reverse.
Tensor bundled(const MergeBundle& bundle, const std::vector<Tensor>& parts);
std::vector<Tensor> unbundled(const MergeBundle& bundle, const Tensor& whole);

}  // namespace graftfs
