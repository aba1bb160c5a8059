// Merges an adapter into a GGUF model. The adapter sees the weights as transformers has them, and
// only those that it changes are converted again.

#include <algorithm>

#include "codec/arithmetic.h"
#include "overlay/dialect/gguf/block_keys.h"
#include "overlay/dialect/gguf/source_weights.h"
#include "overlay/model/layout/end_tokens.h"
#include "overlay/model/quant/format.h"
#include "overlay/model/quant/forms.h"
#include "overlay/model/tokenizer.h"
#include "overlay/source/file_names.h"
#include "overlay/tensor/reshape.h"

namespace graftfs {
namespace {

// The model types of one architecture differ in their experts, or in a wrapper for images. The
// layout of the wrapper also knows the names without it.
std::string model_type_of(const GgufModel& gguf) {
  std::string found;
  for (const auto& [model_type, entry] : gguf_table().items()) {
    const Json& family = gguf_family(model_type);
    if (text_at(family, "architecture") != gguf.architecture()) continue;
    if (model_type.starts_with('~')) return entry.at("like").front();
    if (found.empty() || found == model_type + "_text" ||
        (gguf.count("expert_count") > 0 && family.at("u32").contains("expert_count") &&
         !gguf_family(found).at("u32").contains("expert_count")))
      found = model_type;
  }
  return found;
}

std::vector<float> values_of_small(const Tensor& tensor) {
  constexpr uint64_t kMostValues = 1 << 20;
  if (element_count(tensor.shape()) > kMostValues)
    fail("a row of {} is over the limit of {}", shape_text(tensor.shape()), kMostValues);
  std::vector<float> values(element_count(tensor.shape()));
  widen(tensor.dtype(), bytes_of(read_all(*tensor.data())), values);
  return values;
}

// A tied model may have been saved with both. Each has since been rounded to a type of its own.
bool head_repeats_embedding(const Tensors& tensors) {
  constexpr double kMostSquaredError = 0.25;
  const Tensor &head = tensors.find(kGgufHead)->second,
               &table = tensors.find(kGgufEmbedding)->second;
  if (head.shape() != table.shape() || !is_plain_float(head.dtype()) ||
      !is_plain_float(table.dtype()))
    return false;
  const uint64_t row = table.shape()[0] / 3;
  const std::vector<float> one = values_of_small(take(head, row)),
                           other = values_of_small(take(table, row));
  double error = 0;
  for (size_t i = 0; i < one.size(); ++i) error += (one[i] - other[i]) * (one[i] - other[i]);
  return error < kMostSquaredError * sum_of_squares(one);
}

// Returns as much of a config as the names and transforms need.
Json config_by_keys(const Checkpoint& model, const Checkpoint& adapter) {
  const GgufModel& gguf = gguf_of(model);
  const auto table = model.tensors.find(kGgufEmbedding);
  if (table == model.tensors.end() || table->second.shape().size() != 2)
    fail("the model has no matrix {}", kGgufEmbedding);
  const bool has_token_rows = std::ranges::any_of(adapter.tensors, [](const auto& entry) {
    return contains_any(entry.first, {"embed_tokens", "lm_head"});
  });
  Json config{{"model_type", model_type_of(gguf)},
              {"num_hidden_layers", gguf.layers()},
              {"vocab_size", table->second.shape()[0]},
              {"tie_word_embeddings", !model.tensors.contains(kGgufHead) ||
                                          (has_token_rows && head_repeats_embedding(model.tensors))},
              {"query_pre_attn_scalar", assumed_query_scalar(gguf)}};
  const uint64_t value_heads = gguf.count("ssm.time_step_rank"),
                 latent_key = gguf.count("attention.key_length_mla");
  for (const auto& [setting, count] : std::initializer_list<std::pair<const char*, uint64_t>>{
           {"hidden_size", gguf.count("embedding_length")},
           {"num_attention_heads", gguf.count("attention.head_count")},
           {"head_dim", gguf.count("attention.key_length")},
           {"linear_num_key_heads", gguf.count("ssm.group_count")},
           {"linear_num_value_heads", value_heads},
           {"linear_value_head_dim",
            gguf.count("ssm.inner_size") / std::max<uint64_t>(value_heads, 1)},
           {"qk_nope_head_dim",
            latent_key - std::min(latent_key, gguf.count("rope.dimension_count"))},
           {"v_head_dim", gguf.count("attention.value_length_mla")}})
    if (count > 0) config[setting] = count;
  return config;
}

// A quantized weight is absent, so that it is an error only if the adapter needs it.
Tensors weights_for_adapter(SourceWeights& weights) {
  Tensors tensors;
  for (const SourceWeights::Implied& each : weights.implied()) {
    if (weights.holders(each.name).empty()) continue;
    const std::optional<NamedTensor> encoded = weights.find_encoded(each.name);
    const size_t rank = each.tensor != nullptr && each.tensor->shape ? each.tensor->shape->size() : 0;
    tensors.emplace(
        each.name,
        !encoded ? weights.take(each.name, rank, Dtype::F32)
                 : Tensor::absent(fmt::format(
                       can_decode(encoded->tensor)
                           ? fmt::runtime("{} is quantized; put `dequantize` before this step, and "
                                          "`quantize: same` after it")
                           : fmt::runtime("{} has a type that graftfs does not decode; start from "
                                          "a GGUF of another type"),
                       encoded->name)));
  }
  return tensors;
}

// graftfs folds an unusual query_pre_attn_scalar into these norms, and no key says so. A norm that
// was not scaled has kept the few digits of BF16.
void require_unscaled_norm(const std::string& name, const Tensor& norm, const ModelLayout& layout) {
  const auto targets = layout.names().in_gguf(name);
  if (!targets || targets->empty() ||
      std::ranges::count(targets->front().transforms, "query_scale") == 0)
    return;
  if (std::ranges::any_of(values_of_small(norm),
                          [](float value) { return (std::bit_cast<uint32_t>(value) & 0xFFFF) != 0; }))
    fail(
        "the adapter replaces {}, and the GGUF does not tell whether query_pre_attn_scalar was "
        "folded into it; give the GGUF a `base` (--base), and end with `quantize: gguf-...`",
        name);
}

}  // namespace

void merge_into_gguf(Checkpoint& model, const Checkpoint& adapter, const AdapterMerge& merge,
                     Diagnostics& diagnostics) {
  require_known_conversion(gguf_of(model), "merge the adapter into the model's safetensors");
  Checkpoint named{.allowed = model.allowed};
  named.write_json(config_by_keys(model, adapter));
  const ModelLayout layout(named);
  SourceWeights weights(model.tensors, gguf_of(model), layout);
  const Tensors before = named.tensors = weights_for_adapter(weights);

  Checkpoint without_tokens = adapter;
  std::erase_if(without_tokens.files, [](const auto& file) {
    return is_tokenizer_file(file.first) || file.first == kGenerationConfigFile;
  });
  merge(named, without_tokens);

  for (const auto& [name, old] : before) {
    const auto now = named.tensors.find(name);
    if (now == named.tensors.end()) continue;
    if (now->second == old)
      named.tensors.erase(now);
    else
      require_unscaled_norm(name, old, layout);
  }
  const uint64_t rows = model.tensors.find(kGgufEmbedding)->second.shape()[0];
  for (const auto& [name, tensor] : weights.converted(named.tensors)) {
    // An untied head takes the form of the embedding, which served as the head.
    if (const auto known = model.decoded.find(kGgufEmbedding);
        name == kGgufHead && known != model.decoded.end() && !model.tensors.contains(name))
      model.decoded.emplace(name, known->second);
    model.tensors.insert_or_assign(name, tensor);
  }
  const uint64_t new_rows = model.tensors.find(kGgufEmbedding)->second.shape()[0];
  if (const auto head = model.tensors.find(kGgufHead);
      new_rows != rows && head != model.tensors.end() && head->second.shape().at(0) != new_rows)
    fail("the adapter gives the embedding {}, but has none for the head", count_of(new_rows, "row"));
  follow_adapter_tokens(model, adapter, named.read_json(), new_rows != rows, diagnostics);
  if (!named.files.contains(kSentenceModulesFile)) return;
  std::erase_if(model.tensors, [](const auto& entry) { return entry.first.starts_with("dense_"); });
  add_embedding_modules(named, model, diagnostics);
}

}  // namespace graftfs
