#pragma once

// mergekit works on tensors as transformers holds them, where the experts of a layer are stacked.
// Their angles and thresholds are then those of the stack, however they are stored.

#include "overlay/mergekit/settings.h"
#include "overlay/model/layout/model_layout.h"

namespace graftfs {

// Stored tensors of one shape and dtype that are merged as one, in order. Most are alone.
using MergeGroup = std::vector<std::string>;

std::vector<MergeGroup> merge_groups(const Tensors& tensors, const ModelLayout& layout);

// The stack's name for an expert, and for any other tensor the one in memory. Where no experts are
// stacked, mergekit may go by the stored name, so that counts too.
FilterNames filter_names(std::string_view name, const ModelLayout& layout);

// One tensor for each name of the group, as the one that mergekit sees; and the reverse.
Tensor stacked_as_one(const MergeGroup& group, const std::vector<Tensor>& parts);
std::vector<Tensor> unstacked(const MergeGroup& group, const Tensor& whole);

}  // namespace graftfs
