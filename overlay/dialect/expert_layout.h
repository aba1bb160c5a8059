#pragma once

// The layouts of routed experts: one weight each, or stacks, either way round.

#include <string>
#include <vector>

#include "codec/scheme.h"
#include "overlay/model/layout/model_layout.h"

namespace graftfs {

// Whether the family's loaders have a quantized form of this stack.
bool can_lay_out(const Architecture& architecture, std::string_view name, SchemeFamily family);

// Whether a stack is [experts, inputs, outputs].
bool is_transposed_stack(const Tensors& tensors, const Architecture& architecture,
                         const std::string& name);

// The projections that mlx-lm makes of a stack.
std::vector<std::string> mlx_projections_in(const Architecture& architecture,
                                            std::string_view name);
// What mlx-lm calls a projection of the experts in `holder`, which is `BLOCK.experts` or `BLOCK`.
std::string mlx_stack_name(const Architecture& architecture, std::string_view holder,
                           std::string_view projection);

struct ExpertLayout {
  std::vector<std::string> chosen;
  uint64_t parted = 0, transposed = 0, stacked = 0;  // Of stacks.
};

// Puts the experts of each layer that has a chosen one as the family's loaders want them, which
// is also what its own converter writes: a matrix for each expert and projection, or for MLX a
// stack for each projection. `chosen` is sorted; the result has the names that they have then.
ExpertLayout lay_out_experts(Tensors& tensors, const Architecture& architecture,
                             std::vector<std::string> chosen, SchemeFamily family);

}  // namespace graftfs
