#pragma once

// Finds a model's routed experts and their routers, and keeps its config in line with them.

#include "overlay/model/layout/model_layout.h"
#include "overlay/model/names.h"

namespace graftfs {

inline constexpr std::string_view kExpertsWord = ".experts.";

// Matches one expert's weight, and also a stack of experts.
inline bool is_routed_expert(std::string_view name) { return contains(name, kExpertsWord); }

// Splits a name at the expert's number. The prefix ends with "experts." or "experts.expert_".
std::optional<NumberedName> cut_at_expert(std::string_view name);

// Whether the tensor holds the weights of many experts along its first axis.
bool is_stacked_experts(const ModelLayout& layout, std::string_view name, const Tensor& tensor);

// Whether a stack is [experts, inputs, outputs].
bool is_transposed_stack(const Tensors& tensors, const ModelLayout& layout,
                         const std::string& name);

// A module of experts declares this parameter last.
inline bool is_down_projection(std::string_view leaf) { return contains(leaf, "down"); }

// The experts of one layer.
struct ExpertBlock {
  uint64_t count = 0;
  std::vector<const Tensors::value_type*> routers = {};  // One row for each expert.
};

// Returns each layer's experts, keyed by the module that holds them and usually their router.
std::map<std::string_view, ExpertBlock> expert_blocks(const Tensors& tensors,
                                                      const ModelLayout& layout);

// Returns the config's counts of experts, which some models keep in a nested object.
std::vector<Declared> declared_experts(const ModelLayout& layout);

// Updates the config for layers that each keep one of these lists of experts. Throws if the routers
// would choose more experts than are kept.
void prune_expert_settings(Json& config, const ModelLayout& layout, uint64_t old_count,
                           const std::vector<std::vector<uint64_t>>& kept,
                           Diagnostics& diagnostics);

}  // namespace graftfs
