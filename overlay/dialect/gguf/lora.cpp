// Merges an adapter into a GGUF model. The adapter sees the weights as transformers has them, and
// only those that it changes are converted again.

#include <algorithm>
#include <bit>

#include "codec/lora.h"
#include "overlay/dialect/gguf/source_weights.h"
#include "overlay/dialect/matrices.h"
#include "overlay/model/layout/end_tokens.h"
#include "overlay/model/quant/format.h"
#include "overlay/model/quant/forms.h"
#include "overlay/model/tokenizer.h"
#include "overlay/source/file_names.h"
#include "overlay/tensor/reshape.h"

namespace graftfs {
namespace {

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

bool names_any_of(const Checkpoint& adapter, Words words) {
  return std::ranges::any_of(adapter.tensors,
                             [&](const auto& entry) { return contains_any(entry.first, words); });
}

Json config_for_adapter(const Checkpoint& model, const Checkpoint& adapter) {
  const auto table = model.tensors.find(kGgufEmbedding);
  if (table == model.tensors.end() || table->second.shape().size() != 2)
    fail("the model has no matrix {}", kGgufEmbedding);
  const bool is_tied =
      !model.tensors.contains(kGgufHead) ||
      (names_any_of(adapter, {"embed_tokens", "lm_head"}) && head_repeats_embedding(model.tensors));
  Json config = config_by_keys(model);
  config["vocab_size"] = table->second.shape()[0];
  config["tie_word_embeddings"] = is_tied;
  return config;
}

// It is absent, so that it is an error only if the adapter needs it.
Tensor in_place_of_encoded(const NamedTensor& encoded) {
  return Tensor::absent(fmt::format(
      "{} {}", encoded.name,
      can_decode(encoded.tensor)
          ? "is quantized; put `dequantize` before this step, and `quantize: same` after it"
          : "has a type that graftfs does not decode; start from a GGUF of another type"));
}

Tensors weights_for_adapter(SourceWeights& weights, const Checkpoint& adapter) {
  // A Llama, say, may have been the language model of any wrapper for images.
  constexpr std::string_view kModel = "model.";
  const std::string_view wrapper =
      names_any_of(adapter, {"text_model."}) ? "text_model." : "language_model.";
  const bool is_wrapped = names_any_of(adapter, {wrapper});
  Tensors tensors;
  for (SourceWeights::Implied& each : weights.implied()) {
    std::string& name = each.name;
    if (is_wrapped && name.starts_with(kModel) && !contains(name, wrapper))
      name.insert(kModel.size(), wrapper);
    if (weights.holders(name).empty()) continue;
    const std::optional<NamedTensor> encoded = weights.find_encoded(name);
    const size_t rank = each.shape ? each.shape->size() : 0;
    tensors.emplace(name,
                    encoded ? in_place_of_encoded(*encoded) : weights.take(name, rank, Dtype::F32));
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
  if (std::ranges::any_of(values_of_small(norm), [](float value) {
        return (std::bit_cast<uint32_t>(value) & 0xFFFF) != 0;
      }))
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
  named.write_json(config_for_adapter(model, adapter));
  const ModelLayout layout(named);
  SourceWeights weights(model.tensors, gguf_of(model), layout);
  const Tensors before = named.tensors = weights_for_adapter(weights, adapter);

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
  const Shape table = model.tensors.find(kGgufEmbedding)->second.shape();
  const bool is_resized = table[0] != rows;
  if (const auto head = model.tensors.find(kGgufHead);
      is_resized && head != model.tensors.end() && head->second.shape() != table)
    fail("the adapter gives the embedding {}, but has none for the head",
         count_of(table[0], "row"));
  follow_adapter_tokens(model, adapter, named.read_json(), is_resized, diagnostics);
  if (!named.files.contains(kSentenceModulesFile)) return;
  std::erase_if(model.tensors, [](const auto& entry) { return entry.first.starts_with("dense_"); });
  add_embedding_modules(named, model, diagnostics);
}

}  // namespace graftfs
