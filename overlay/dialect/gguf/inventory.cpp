// Compares the tensors of a GGUF model with those that its keys imply.

#include <fmt/format.h>

#include <algorithm>

#include "base/text.h"
#include "overlay/dialect/gguf/block_keys.h"
#include "overlay/dialect/gguf/companions.h"

namespace graftfs {
namespace {

// A block needs each weight that its family has, unless it has one of the others in its row here.
constexpr auto kStandIns = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"attn_q", "attn_qkv attn_qkv_gate attn_q_b ssm_in"},
    {"attn_k attn_v", "attn_qkv attn_qkv_gate attn_kv_a_mqa ssm_in"},
    {"attn_q_a attn_q_a_norm attn_q_b", "attn_q"},
    {"attn_k_b attn_v_b", "attn_kv_b"},
    {"attn_output attn_q_norm attn_k_norm", "ssm_out"},
    {"attn_q attn_k attn_v attn_output attn_q_norm attn_k_norm", "shortconv.out_proj"},
    {"attn_qkv", "attn_q attn_qkv_gate ssm_in"},
    {"attn_gate", "attn_output attn_qkv_gate ssm_in"},
    {"ssm_alpha ssm_beta", "attn_output ssm_beta_alpha ssm_ba"},
    {"ssm_conv1d ssm_a ssm_ba ssm_norm ssm_out", "attn_output"},
    {"shortconv.conv shortconv.in_proj shortconv.out_proj", "attn_output"},
    {"ffn_gate_up_exps", "ffn_gate_exps"},
    {"ffn_gate ffn_up ffn_down", "ffn_gate_inp"},
    {"ffn_gate_exps ffn_up_exps", "ffn_down ffn_gate_up_exps"},
    {"ffn_gate_inp ffn_down_exps", "ffn_down"},
    {"ffn_gate_inp_shexp ffn_gate_shexp ffn_up_shexp ffn_down_shexp", "ffn_down"},
});

bool has_word(std::string_view words, std::string_view word) {
  return std::ranges::count(split_at(words, " "), word) > 0;
}

// ggml does not tell a shape from the same one with sides of one in front.
Shape without_leading_ones(Shape shape) {
  shape.erase(shape.begin(), std::ranges::find_if(shape, [](uint64_t side) { return side != 1; }));
  return shape;
}

class GgufInventory {
 public:
  GgufInventory(const Checkpoint& model, Diagnostics& diagnostics)
      : tensors_(model.tensors),
        gguf_(gguf_of(model)),
        family_(gguf_.family()),
        architecture_(gguf_.architecture()),
        diagnostics_(diagnostics) {
    for (const auto& [name, tensor] : tensors_)
      if (const auto block = block_of(name); block && !block->rest.empty())
        blocks_[block->number].insert(module_of(block->rest.substr(1)));
  }

  void run() {
    check_shapes();
    check_rivals();
    // An MTP head may be a file of its own, and so may Gemma's embedding for each layer.
    if ((!blocks_.empty() && blocks_.begin()->first >= gguf_.layers()) ||
        (tensors_.size() == 1 && tensors_.contains("per_layer_token_embd.weight")))
      return;
    find_missing();
    if (missing_.empty()) return;
    constexpr size_t kShown = 3;
    const size_t more = missing_.size() - std::min(missing_.size(), kShown);
    missing_.resize(missing_.size() - more);
    diagnostics_.report(code::kMissingWeights, "the model lacks {}{}; `graft` can bring them",
                        fmt::join(missing_, ", "),
                        more > 0 ? fmt::format(" and {} more", more) : "");
  }

 private:
  using Kinds = std::set<std::string_view>;

  bool has_name_with(std::string_view part) const {
    return std::ranges::any_of(tensors_,
                               [&](const auto& entry) { return contains(entry.first, part); });
  }

  void find_missing() {
    const bool is_known = !family_.empty();
    // Other programs than llama.cpp have names of their own.
    const bool has_layers = std::ranges::any_of(
        tensors_, [](const auto& entry) { return cut_at_layer(entry.first).has_value(); });
    if (!is_known && has_layers && !has_name_with("blk.")) return;
    // CodeShell may have only a head.
    if ((is_known || gguf_.keys.contains("tokenizer.ggml.tokens")) &&
        architecture_ != "codeshell" && !tensors_.contains(kGgufEmbedding))
      missing_.emplace_back(kGgufEmbedding);
    if (const std::string norm = text_at(family_, "final_norm");
        is_known && !tensors_.contains(norm))
      missing_.push_back(norm);
    if (text_at(family_, "head") == "stored" && !tensors_.contains(kGgufHead) &&
        !gguf_.dropped.contains(std::string(kGgufHead)))
      missing_.emplace_back(kGgufHead);
    if (is_known ? blocks_.empty() : !has_layers)
      missing_.push_back(fmt::format("its {}", count_of(gguf_.layers(), "layer")));
    else if (gguf_.count("expert_count") > 1 && !has_name_with("_exps.") &&
             !has_name_with(".ffn_down.0.") &&
             gguf_.layers() > gguf_.count("leading_dense_block_count"))
      missing_.push_back(fmt::format("its {}", count_of(gguf_.count("expert_count"), "expert")));
    const Names needed = family_weights();
    for (const auto& [number, kinds] : blocks_)
      if (number < kMaxGgufLayers) find_missing_in(number, kinds, needed);
    for (const std::string& name : gguf_.dropped)
      if (!tensors_.contains(name) &&
          (name.ends_with(".weight") ||
           tensors_.contains(fmt::format("{}.weight", parent_of(name)))))
        missing_.push_back(name);
  }

  bool is_optional(std::string_view kind) const {
    const Json& optional = value_at(family_, "optional");
    return optional.contains(kind) && gguf_.count(optional.at(kind).get<std::string>()) == 0;
  }

  // Returns the kinds of weights that the family's layers become.
  Names family_weights() const {
    std::set<std::string> kinds;
    for (const Json& rule : value_at(family_, "layer"))
      for (const std::string_view target : split_at(rule.get_ref<const std::string&>(), ", "))
        if (const std::string_view name = split_at(target, " ").front();
            !name.ends_with(".bias") && !is_optional(module_of(name)) &&
            (!name.ends_with("_shexp") || gguf_.count("expert_shared_count") > 0 ||
             gguf_.count("expert_shared_feed_forward_length") > 0))
          kinds.emplace(module_of(name));
    return {kinds.begin(), kinds.end()};
  }

  void find_missing_in(uint64_t block, const Kinds& kinds, Names needed) {
    if (kinds.contains("ffn_gate_inp") && !kinds.contains("ffn_down.0") &&
        std::ranges::count(needed, "ffn_down_exps") == 0)
      needed.emplace_back("ffn_down_exps");
    for (const std::string_view weight : weights_done_without(gguf_, block))
      std::erase(needed, std::string(module_of(weight)));
    for (const std::string& kind : needed) {
      const auto is_spared = [&](const auto& row) {
        return has_word(row.first, kind) &&
               std::ranges::any_of(split_at(row.second, " "),
                                   [&](std::string_view other) { return kinds.contains(other); });
      };
      if (!kinds.contains(kind) && std::ranges::none_of(kStandIns, is_spared))
        missing_.push_back(fmt::format("{}.{}.{}", kBlockPrefix, block, kind));
    }
  }

  // A side of 0 may have any length. Only a few shapes are the same in every architecture.
  ByName<Shape> shapes_of(uint64_t block) const {
    const auto count = [&](std::string_view key) { return count_for_block(gguf_, block, key); };
    const uint64_t width = count("embedding_length");
    if (family_.empty())
      return {{"token_embd", {0, width}},
              {"output_norm", {width}},
              {"attn_norm", {width}},
              {"attn_output", {width, 0}},
              {"ffn_down", {width, 0}}};
    const uint64_t heads = count("attention.head_count"), shared = count("attention.head_count_kv");
    const auto head_size = [&](std::string_view key) -> uint64_t {
      if (count("attention.kv_lora_rank") > 0) return 0;
      if (const uint64_t local = count(fmt::format("{}_swa", key));
          local > 0 && !has_full_attention(gguf_, block))
        return local;
      return count(key) > 0 || heads == 0 ? count(key) : width / heads;
    };
    const uint64_t key = head_size("attention.key_length"),
                   value = head_size("attention.value_length");
    const uint64_t inner = count("feed_forward_length"), experts = count("expert_count");
    const uint64_t of_expert = family_.at("u32").contains("expert_feed_forward_length")
                                   ? count("expert_feed_forward_length")
                                   : inner;
    const auto parts = [&](const char* kind) -> uint64_t {
      return 1 + std::ranges::count(value_at(family_, "doubled"), Json(kind));
    };
    const uint64_t queries = heads * key * parts("attn_q"), up = inner * parts("ffn_up");
    const bool spans_heads = family_.contains("norms_span_heads");
    ByName<Shape> shapes{{"attn_q", {queries, width}},
                         {"attn_k", {shared * key, width}},
                         {"attn_v", {shared * value, width}},
                         {"attn_output", {width, heads * value}},
                         {"attn_q_norm", {spans_heads ? heads * key : key}},
                         {"attn_k_norm", {spans_heads ? shared * key : key}},
                         {"attn_sinks", {heads}},
                         {"ffn_gate", {inner, width}},
                         {"ffn_up", {up, width}},
                         {"ffn_down", {width, inner}},
                         {"ffn_gate_inp", {experts, width}},
                         {"ffn_gate_exps", {experts, of_expert, width}},
                         {"ffn_up_exps", {experts, of_expert, width}},
                         {"ffn_gate_up_exps", {experts, 2 * of_expert, width}},
                         {"ffn_down_exps", {experts, width, of_expert}},
                         {"ffn_down_shexp", {width, 0}},
                         {"ssm_norm", {count("ssm.state_size")}},
                         {"ssm_out", {width, count("ssm.inner_size")}},
                         {"nextn.eh_proj", {width, 2 * width}}};
    for (const char* kind :
         {"output_norm", "attn_norm", "ffn_norm", "post_attention_norm", "post_ffw_norm"})
      shapes.emplace(kind, Shape{width});
    for (const char* kind : {"token_embd", "output", "attn_qkv", "attn_qkv_gate", "attn_gate",
                             "attn_q_a", "attn_kv_a_mqa", "ffn_gate_shexp", "ffn_up_shexp"})
      shapes.emplace(kind, Shape{0, width});
    return shapes;
  }

  static bool fits(const Shape& stored, const Shape& expected) {
    Shape shape = without_leading_ones(stored);
    if (shape.size() > expected.size()) return false;
    shape.insert(shape.begin(), expected.size() - shape.size(), 1);
    return std::ranges::equal(shape, expected, [](uint64_t side, uint64_t wanted) {
      return wanted == 0 || side == wanted;
    });
  }

  void check_shapes() {
    std::optional<uint64_t> number;
    ByName<Shape> shapes;
    std::string first;
    uint64_t count = 0;
    for (const auto& [name, tensor] : tensors_) {
      const auto block = block_of(name);
      const std::string_view rest = block ? block->rest.substr(block->rest.empty() ? 0 : 1) : name;
      if (const uint64_t own = block ? block->number : 0; std::exchange(number, own) != own)
        shapes = shapes_of(own);
      const auto found = shapes.find(parent_of(rest));
      if (found == shapes.end() || !is_one_of(leaf_of(rest), {"weight", "bias"})) continue;
      Shape expected = found->second;
      if (rest.ends_with(".bias") && expected.size() > 1) expected.pop_back();
      if (fits(tensor.shape(), expected) || count++ > 0) continue;
      Names sides;
      sides.reserve(expected.size());
      for (const uint64_t side : expected) sides.push_back(side > 0 ? std::to_string(side) : "*");
      first = fmt::format("{} is {}, but the keys make it [{}]", name, shape_text(tensor.shape()),
                          fmt::join(sides, ", "));
    }
    if (count > 0)
      diagnostics_.report(code::kWeightShape, "{}{}", first,
                          count > 1 ? fmt::format("; {} more do not fit either", count - 1) : "");
  }

  // llama.cpp refuses a tensor that it has no use for.
  void check_rivals() {
    if (family_.empty()) return;
    if (text_at(family_, "head") == "tied" && tensors_.contains(kGgufHead))
      diagnostics_.report(
          code::kBrokenResult,
          "llama.cpp's {} takes the embedding for the head, and cannot load one of its own",
          architecture_);
    for (const auto& entry : tensors_) {
      for (const std::string& rival : rival_names(entry.first)) {
        if (!tensors_.contains(rival)) continue;
        diagnostics_.report(code::kIncompleteLayer, "llama.cpp takes {} or {}, but not both",
                            entry.first, rival);
        return;
      }
    }
  }

  const Tensors& tensors_;
  const GgufModel& gguf_;
  const Json& family_;
  std::string architecture_;
  Diagnostics& diagnostics_;
  std::map<uint64_t, Kinds> blocks_;
  Names missing_;
};

}  // namespace

void note_dropped(const TensorSnapshot& before, Checkpoint& model) {
  const Tensors& now = model.tensors;
  for (const auto& [name, tensor] : before) {
    if (name.ends_with(".weight") && !now.contains(name) &&
        (name == kGgufHead || name.starts_with("rope_f") || name.starts_with("dense_")))
      gguf_of(model).dropped.insert(name);
    const auto kept = now.find(name);
    if (!name.ends_with(".weight") || kept == now.end() || kept->second != tensor) continue;
    for (const char* ending : {".scale", ".bias"})
      if (std::string other = std::string(module_of(name)) + ending;
          !now.contains(other) &&
          std::ranges::binary_search(before, other, {}, &Tensors::value_type::first))
        gguf_of(model).dropped.insert(std::move(other));
  }
}

void check_gguf_inventory(const Checkpoint& model, Diagnostics& diagnostics) {
  const GgufModel& gguf = gguf_of(model);
  const Json type = gguf_scalar(gguf.keys, "general.type");
  const bool is_vocabulary = model.tensors.empty() && model.stored &&
                             model.stored->shards.size() == 1 &&
                             model.stored->shards.front()->tensor_count == 0;
  // A draft borrows weights from its target, and a vocoder's keys mean other things.
  const auto has = [&](const char* key) { return gguf.keys.contains(gguf.own_key(key)); };
  if ((type.is_null() || type == "model") && gguf.layers() > 0 && !is_vocabulary &&
      !has("target_layers") && !has("target_hidden_size") && !has("features_length"))
    GgufInventory(model, diagnostics).run();
}

}  // namespace graftfs
