#pragma once

// A model's routed experts, their routers, and what its config says of them.

#include "overlay/model/layout/model_layout.h"
#include "overlay/model/names.h"

namespace graftfs {

inline constexpr std::string_view kExpertsWord = ".experts.";

// One expert's weight, or a stack of them.
inline bool is_routed_expert(std::string_view name) { return contains(name, kExpertsWord); }

// Cuts after "experts." or "experts.expert_", which stays at the end of the prefix.
std::optional<NumberedName> cut_at_expert(std::string_view name);

// The weights of many experts along a first axis.
bool is_stacked_experts(const ModelLayout& layout, std::string_view name, const Tensor& tensor);

// Whether a stack is [experts, inputs, outputs].
bool is_transposed_stack(const Tensors& tensors, const ModelLayout& layout,
                         const std::string& name);

// A module of experts declares this parameter last.
inline bool is_down_projection(std::string_view leaf) { return contains(leaf, "down"); }

// The experts of one layer.
struct ExpertBlock {
  uint64_t count = 0;
  std::vector<const Tensors::value_type*> routers = {};  // They should have a row for each.
};

// By the module that holds the experts, and usually their router.
std::map<std::string_view, ExpertBlock> expert_blocks(const Tensors& tensors,
                                                      const ModelLayout& layout);

// The config's counts of experts. Some models keep them in an object of their own.
std::vector<Declared> declared_experts(const ModelLayout& layout);

// Sets the count for layers that each keep one of these lists. Throws if the routers would choose
// more experts than that.
void prune_expert_settings(Json& config, const ModelLayout& layout, uint64_t old_count,
                           const std::vector<std::vector<uint64_t>>& kept,
                           Diagnostics& diagnostics);

}  // namespace graftfs
