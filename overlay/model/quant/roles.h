#pragma once

// What the conventional names of tensors say about their place in a model.

#include <optional>
#include <string>
#include <vector>

#include "overlay/tensor/tensor.h"

namespace graftfs {

// The last component of a module's path, and what comes before it.
std::string_view leaf_of(std::string_view module);
std::string_view parent_of(std::string_view module);

bool is_norm(std::string_view name);
bool is_embedding(std::string_view name);
bool is_head(std::string_view name);
bool is_router(std::string_view name);
// The component that puts the tensor in a vision or audio tower, or "".
std::string_view tower_of(std::string_view name);
// Layers past `layer_count` predict further tokens too. A count of 0 is unknown.
bool is_mtp(std::string_view name, uint64_t layer_count);

// A `.weight` with two axes.
bool is_matrix(std::string_view name, const Tensor& tensor);
// The weights of many experts along a first axis.
bool is_stacked_experts(std::string_view name, const Tensor& tensor);
// The projections in stacked experts: gate_proj and up_proj for gate_up_proj, else the one.
std::vector<std::string_view> projections_in(std::string_view name);

// Equal for the weights that a server joins into one matrix, such as q, k and v.
std::optional<std::string> fused_matrix_of(std::string_view name);
// Equal for the weights that a server runs with one scheme: a fused matrix, or all routed
// experts of a layer.
std::optional<std::string> fused_layer_of(std::string_view name, const Tensor& tensor);

}  // namespace graftfs
