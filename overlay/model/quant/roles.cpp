#include "overlay/model/quant/roles.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <initializer_list>

#include "base/text.h"
#include "overlay/model/checkpoint.h"

namespace graftfs {
namespace {

// The first component of a dotted path that passes the test, or "".
template <typename Test>
std::string_view first_component(std::string_view path, const Test& test) {
  for (size_t start = 0, end = 0; start < path.size(); start = end + 1) {
    end = std::min(path.find('.', start), path.size());
    if (const std::string_view component = path.substr(start, end - start); test(component))
      return component;
  }
  return {};
}

struct FusedMember {
  std::string_view leaf, matrix;
};

constexpr std::array<FusedMember, 22> kFusedMembers{{
    {"q_proj", "qkv"},
    {"k_proj", "qkv"},
    {"v_proj", "qkv"},
    {"wq", "qkv"},
    {"wk", "qkv"},
    {"wv", "qkv"},
    {"query", "qkv"},
    {"key", "qkv"},
    {"value", "qkv"},
    {"gate_proj", "gate_up"},
    {"up_proj", "gate_up"},
    {"w1", "gate_up"},
    {"w3", "gate_up"},
    {"q_a_proj", "latent"},
    {"kv_a_proj_with_mqa", "latent"},
    {"wq_a", "latent"},
    {"wkv_a_with_mqa", "latent"},
    {"wkv", "latent"},
    {"in_proj_qkv", "qkvz"},
    {"in_proj_z", "qkvz"},
    {"in_proj_b", "ba"},
    {"in_proj_a", "ba"},
}};

}  // namespace

std::string_view leaf_of(std::string_view module) { return module.substr(module.rfind('.') + 1); }

std::string_view parent_of(std::string_view module) {
  const size_t dot = module.rfind('.');
  return module.substr(0, dot == std::string_view::npos ? 0 : dot);
}

bool is_norm(std::string_view name) {
  const std::string_view leaf = leaf_of(module_of(name));
  return contains(leaf, "norm") || contains(leaf, "Norm") || leaf.starts_with("ln_");
}

bool is_embedding(std::string_view name) {
  const std::string_view leaf = leaf_of(module_of(name));
  if (contains(leaf, "proj")) return false;
  return is_input_embedding(name) || (contains(leaf, "embed") && !is_output_head(name)) ||
         leaf.ends_with("_emb") || is_one_of(leaf, {"wpe", "relative_attention_bias"});
}

bool is_head(std::string_view name) {
  return is_output_head(name) ||
         is_one_of(leaf_of(module_of(name)), {"head", "score", "classifier"});
}

bool is_router(std::string_view name) {
  const std::string_view module = module_of(name);
  return is_one_of(leaf_of(module), {"gate", "router", "shared_expert_gate"}) ||
         is_one_of(leaf_of(parent_of(module)), {"gate", "router"});
}

std::string_view tower_of(std::string_view name) {
  return first_component(parent_of(name), [](std::string_view word) {
    return word.starts_with("vision") || word.starts_with("visual") || word.starts_with("audio") ||
           word.ends_with("_projector") || word == "embed_vision" || word == "embed_audio";
  });
}

bool is_mtp(std::string_view name, uint64_t layer_count) {
  std::string_view previous;
  const auto in_head = [&](std::string_view word) {
    uint64_t layer = 0;
    if (previous == "layers") std::from_chars(word.data(), word.data() + word.size(), layer);
    previous = word;
    return word == "mtp" || word.starts_with("mtp_") || word == "nextn" ||
           (layer_count != 0 && layer >= layer_count);
  };
  return !first_component(name, in_head).empty();
}

bool is_matrix(std::string_view name, const Tensor& tensor) {
  return tensor.shape().size() == 2 && name.ends_with(".weight");
}

bool is_stacked_experts(std::string_view name, const Tensor& tensor) {
  return tensor.shape().size() == 3 && !contains(name, "conv") && !contains(name, "lora") &&
         (contains(name, "experts") || contains(name, "switch_") || contains(name, "moe.")) &&
         (name.ends_with(".weight") || name.ends_with("_proj"));
}

std::vector<std::string_view> projections_in(std::string_view name) {
  const std::string_view leaf = leaf_of(module_of(name));
  if (leaf == "gate_up_proj") return {"gate_proj", "up_proj"};
  return {leaf};
}

std::optional<std::string> fused_matrix_of(std::string_view name) {
  if (!name.ends_with(".weight")) return std::nullopt;
  const std::string_view module = module_of(name);
  const auto* member = std::ranges::find(kFusedMembers, leaf_of(module), &FusedMember::leaf);
  if (member == kFusedMembers.end()) return std::nullopt;
  return std::string(parent_of(module)).append(" ").append(member->matrix);
}

std::optional<std::string> fused_layer_of(std::string_view name, const Tensor& tensor) {
  if (!is_matrix(name, tensor) && !is_stacked_experts(name, tensor)) return std::nullopt;
  constexpr std::string_view kExperts = ".experts.";
  const size_t experts = name.find(kExperts);
  if (experts == std::string_view::npos || is_norm(name)) return fused_matrix_of(name);
  return std::string(name.substr(0, experts + kExperts.size()));
}

}  // namespace graftfs
