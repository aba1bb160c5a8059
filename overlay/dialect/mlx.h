#pragma once

// What mlx_lm.convert does beside quantizing, for the `quantize` step.

#include <string>
#include <vector>

#include "overlay/model/layout/model_layout.h"
#include "overlay/steps/step.h"

namespace graftfs {

// mlx_lm.convert would cast first. A hidden cast loses precision, so that is left to the recipe.
void note_declared_dtype(const Json& config, Dtype weights, StepContext& context);

// In some families, mlx-lm takes stacked experts as a sign that all else is converted too.
void finish_mlx_conversion(Tensors& tensors, const Architecture& architecture,
                           StepContext& context);

// Takes out of `names` the routers and other weights that get 8 bits in every scheme.
std::vector<std::string> take_precise_weights(std::vector<std::string>& names,
                                              const Tensors& tensors,
                                              const Architecture& architecture,
                                              uint64_t group_size);

}  // namespace graftfs
