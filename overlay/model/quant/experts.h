#pragma once

#include <vector>

#include "codec/scheme.h"
#include "overlay/tensor/tensor.h"

namespace graftfs {

// Whether stacked experts have a name that says how to part them: `experts.PROJECTION`.
bool has_expert_projections(std::string_view name);

// Stacked experts as the family's loaders want them, which is also what its own converter
// writes: a matrix for each expert and projection, or for MLX a stack for each projection. Empty
// if they are already so.
std::vector<NamedTensor> parted_experts(std::string_view name, const Tensor& stack,
                                        SchemeFamily family);

}  // namespace graftfs
