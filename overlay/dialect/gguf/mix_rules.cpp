// Which type llama-quantize gives to each tensor.

#include <algorithm>

#include "base/text.h"
#include "overlay/dialect/gguf/block_keys.h"
#include "overlay/dialect/gguf/mix.h"

namespace graftfs {
namespace {

enum class MixRole : uint8_t { Head, Value, Key, Output, Down, Other };

// What the rules may ask about a tensor and its model.
struct MixSpot {
  bool has_imatrix, is_70b;
  uint64_t experts, group;        // `group` is the query heads for each KV head.
  uint64_t place = 0, count = 0;  // Among the values, or the down projections.
  bool has_odd_rows = false;      // For the mix's main type.
};

struct MixRule {
  MixRole role;
  std::string_view mixes;  // Their names without "gguf-", or empty for all.
  Dtype dtype;
  bool (*holds)(const MixSpot&) = [](const MixSpot&) { return true; };
};

// The first and last eighth of the layers get more bits, and so does every third in between.
bool is_favoured(const MixSpot& at) {
  return at.place < at.count / 8 || at.place >= 7 * at.count / 8 ||
         (at.place - at.count / 8) % 3 == 2;
}

bool is_in_first_eighth(const MixSpot& at) { return at.place < at.count / 8; }

// With eight experts, or with few KV heads, attention is a small part of the model.
bool has_eight_experts(const MixSpot& at) { return at.experts == 8; }
bool has_few_kv_heads(const MixSpot& at) { return at.group >= 4; }

// The first rule that holds decides. Without one, a tensor has the mix's main type.
std::span<const MixRule> mix_rules() {
  using enum Dtype;
  using enum MixRole;
  static const MixRule rules[] = {
      {Head, "q8_0", Q8_0},
      {Head, "", Q8_0, [](const MixSpot& at) { return at.has_odd_rows; }},
      {Head, "", Q6_K},

      {Key, "", Q8_0, has_eight_experts},

      {Value, "", Q8_0, has_eight_experts},
      {Value, "q5_k_m q4_k_m", Q6_K, is_favoured},
      {Value, "q4_k_m q4_k_s q3_k_m q3_k_s q2_k", Q5_K,
       [](const MixSpot& at) { return at.is_70b; }},
      {Value, "q4_k_s", Q5_K, [](const MixSpot& at) { return at.place < 4; }},
      {Value, "iq4_nl iq4_xs", Q5_K, has_few_kv_heads},
      {Value, "q3_k_l", Q5_K},
      {Value, "q3_k_m", Q5_K, [](const MixSpot& at) { return at.place < 2; }},
      {Value, "q3_k_m", Q4_K},
      {Value, "q2_k", Q4_K, has_few_kv_heads},
      {Value, "q2_k", Q3_K},

      {Output, "q4_k_m q4_k_s iq4_nl iq4_xs q3_k_m q3_k_s q2_k", Q5_K, has_eight_experts},
      {Output, "q3_k_l", Q5_K, [](const MixSpot& at) { return !has_eight_experts(at); }},
      {Output, "q3_k_m", Q4_K},
      {Output, "q2_k", Q3_K},

      {Down, "q5_k_m q4_k_m", Q6_K, is_favoured},
      {Down, "q5_0", Q5_1,
       [](const MixSpot& at) { return at.has_imatrix && is_in_first_eighth(at); }},
      {Down, "q4_k_s", Q5_K, is_in_first_eighth},
      {Down, "q4_0", Q4_1,
       [](const MixSpot& at) { return at.has_imatrix && is_in_first_eighth(at); }},
      {Down, "iq4_nl iq4_xs", Q5_K,
       [](const MixSpot& at) { return !at.has_imatrix && is_in_first_eighth(at); }},
      {Down, "q3_k_l", Q5_K},
      {Down, "q3_k_m", Q5_K, [](const MixSpot& at) { return at.place < at.count / 16; }},
      {Down, "q3_k_m", Q4_K},
      {Down, "q2_k", Q3_K},
  };
  return rules;
}

// Each type that a mix can give, and what takes its place in rows that are too odd for it.
constexpr auto kTypeFallbacks = [] {
  using enum Dtype;
  return std::to_array<std::pair<Dtype, Dtype>>({
      {F32, F32},
      {BF16, BF16},
      {F16, F16},
      {Q8_0, F16},
      {Q6_K, Q8_0},
      {Q5_1, F16},
      {Q5_K, Q5_1},
      {Q5_0, F16},
      {Q4_1, F16},
      {Q4_K, Q5_0},
      {Q4_0, F16},
      {IQ4_NL, F16},
      {IQ4_XS, IQ4_NL},
      {MXFP4, F16},
      {Q3_K, Q4_0},
      {Q2_K, Q4_0},
  });
}();

MixRole mix_role(std::string_view name, bool is_tied) {
  if (name == kGgufHead ||
      (is_tied && is_one_of(name, {kGgufEmbedding, "per_layer_token_embd.weight"})))
    return MixRole::Head;
  if (contains_any(
          name, {"attn_v.weight", "attn_qkv.weight", "attn_qkv_gate.weight", "attn_kv_b.weight"}))
    return MixRole::Value;
  if (contains(name, "attn_k.weight")) return MixRole::Key;
  if (contains(name, "attn_output.weight")) return MixRole::Output;
  return contains(name, "ffn_down") ? MixRole::Down : MixRole::Other;
}

MixSpot spot_of_model(const GgufModel& gguf, bool has_imatrix) {
  // Where each block has a count of its own, the first block's stands for all.
  constexpr std::string_view kSharedHeads = "attention.head_count_kv";
  const uint64_t heads = count_for_block(gguf, 0, "attention.head_count"),
                 shared = gguf.keys.contains(gguf.own_key(kSharedHeads))
                              ? count_for_block(gguf, 0, kSharedHeads)
                              : heads;
  const std::string architecture = gguf.architecture();
  return {.has_imatrix = has_imatrix,
          .is_70b = gguf.count("block_count") == 80 &&
                    (is_one_of(architecture, {"qwen2", "deci", "olmo"}) ||
                     (architecture == "llama" && heads != shared)),
          .experts = gguf.count("expert_count"),
          .group = shared == 0 ? 0 : heads / shared};
}

std::vector<MixRule> rules_of_mix(const SchemeEntry& mix) {
  const std::string_view own = mix.name.substr(mix.name.find('-') + 1);
  std::vector<MixRule> rules;
  for (const MixRule& rule : mix_rules())
    if (is_block_type(mix.main_dtype) &&
        (rule.mixes.empty() || std::ranges::count(split_at(rule.mixes, " "), own) > 0))
      rules.push_back(rule);
  return rules;
}

}  // namespace

bool takes_part_in_mix(std::string_view name, const Tensor& tensor) {
  return tensor.shape().size() >= 2 && name.ends_with(".weight") &&
         !contains_any(name, {"_norm.weight", "ffn_gate_inp", "ssm_conv1d", "shortconv.conv.",
                              "position_embd", "token_types", "_coef.weight"});
}

bool may_have_blocks(std::string_view name, const Tensor& tensor) {
  // ggml takes a matrix of one row for a vector.
  return takes_part_in_mix(name, tensor) &&
         element_count(tensor.shape()) != tensor.shape().back() &&
         !contains_any(name, {"altup", "laurel", "per_layer_model_proj"});
}

TypesByName choose_types(const Checkpoint& model, const SchemeEntry& mix, const TypesByName& given,
                         bool has_imatrix) {
  const auto converts = is_block_type(mix.main_dtype) ? may_have_blocks : takes_part_in_mix;
  const bool is_tied = gguf_head(model.tensors) != kGgufHead;
  std::map<MixRole, Names> by_role;
  for (const auto& [name, tensor] : model.tensors)
    if (converts(name, tensor)) by_role[mix_role(name, is_tied)].push_back(name);

  const std::vector<MixRule> rules = rules_of_mix(mix);
  MixSpot at = spot_of_model(gguf_of(model), has_imatrix);
  TypesByName chosen = given;
  for (auto& [role, names] : by_role) {
    std::ranges::sort(names, natural_less);
    const bool is_down = role == MixRole::Down;
    at.count = is_down ? gguf_of(model).count("block_count") : names.size();
    // A tensor with a given type takes no place, so the mix shifts for those after it.
    uint64_t next_place = 0;
    for (const std::string& name : names) {
      if (given.contains(name)) continue;
      // With experts, a block may have several down projections.
      const auto block = is_down && at.experts > 1 ? block_of(name) : std::nullopt;
      at.place = block ? block->number : next_place++;
      at.has_odd_rows = model.tensors.at(name).shape().back() % dtype_block(mix.main_dtype) != 0;
      const auto rule = std::ranges::find_if(rules, [&at, own = role](const MixRule& each) {
        return each.role == own && each.holds(at);
      });
      chosen.emplace(name, rule != rules.end() ? rule->dtype : mix.main_dtype);
    }
  }
  return chosen;
}

Dtype fitting_type(Dtype wanted, uint64_t columns) {
  const auto* row = std::ranges::find(kTypeFallbacks, wanted, &std::pair<Dtype, Dtype>::first);
  if (row == kTypeFallbacks.end() || columns % dtype_block(wanted) == 0) return wanted;
  return columns % dtype_block(row->second) == 0 ? row->second : Dtype::F16;
}

std::vector<Dtype> mixable_types() {
  std::vector<Dtype> types(kTypeFallbacks.size());
  std::ranges::transform(kTypeFallbacks, types.begin(), &std::pair<Dtype, Dtype>::first);
  return types;
}

}  // namespace graftfs
