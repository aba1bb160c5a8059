#pragma once

// What a weight is to the loaders that quantize or fuse it.

#include <optional>
#include <string>
#include <vector>

#include "overlay/model/layout/model_layout.h"

namespace graftfs {

// An output head or a classifier, under one of the usual names in a file or in memory.
bool is_head(const Architecture& architecture, std::string_view name);
// A `.weight` with two axes.
bool is_matrix(std::string_view name, const Tensor& tensor);
// Whether transformers builds an nn.Linear for a matrix.
bool is_linear(const Architecture& architecture, std::string_view name);
// The weights of many experts along a first axis.
bool is_stacked_experts(const Architecture& architecture, std::string_view name,
                        const Tensor& tensor);
// One expert's weight, or a stack of them.
bool is_routed_expert(std::string_view name);
// The projections in a stack of experts, such as gate_proj and up_proj for gate_up_proj.
std::vector<std::string> projections_in(const Architecture& architecture, std::string_view name);

// The module that a server joins the weight into, such as a layer's `qkv_proj`.
std::optional<std::string> fused_matrix_of(const Architecture& architecture, std::string_view name);
// Equal for the weights that a server runs with one scheme: a fused matrix, or all routed
// experts of a layer.
std::optional<std::string> fused_layer_of(const Architecture& architecture, std::string_view name,
                                          const Tensor& tensor);

}  // namespace graftfs
