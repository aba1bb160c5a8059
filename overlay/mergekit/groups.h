#pragma once

// mergekit works on tensors as transformers holds them, with a layer's experts stacked. Angles and
// thresholds are therefore computed over the stack, however the experts are stored.

#include "overlay/mergekit/settings.h"
#include "overlay/model/layout/model_layout.h"

namespace graftfs {

// Names stored tensors of one shape and dtype that are merged as one. Most groups have one tensor.
using MergeGroup = std::vector<std::string>;

std::vector<MergeGroup> merge_groups(const Tensors& tensors, const ModelLayout& layout);

// A filter sees an expert by its stack's name, and any other tensor by its name in memory. In a
// family that stacks no experts, mergekit may use the stored name, so that counts too.
FilterNames filter_names(std::string_view name, const ModelLayout& layout);

// These join a group's tensors into the one that mergekit sees, and split the result again.
Tensor stacked_as_one(const MergeGroup& group, const std::vector<Tensor>& parts);
std::vector<Tensor> unstacked(const MergeGroup& group, const Tensor& whole);

}  // namespace graftfs
