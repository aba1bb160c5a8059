#include <algorithm>

#include "base/text.h"
#include "overlay/model/layout/checks.h"
#include "overlay/model/layout/ties.h"
#include "overlay/tensor/origins.h"

namespace graftfs {
namespace {

using TokenTables = std::vector<const Tensors::value_type*>;

// Padding, a second vocabulary and image tokens add rows that the usual key does not count.
bool may_have_rows(const Json& config, const Declared& size, uint64_t rows) {
  for (const std::string& section : language_sections(config))
    for (const auto& [key, value] : section_at(config, section).items())
      if (key != size.key && (contains(key, "vocab") || key == "cross_attention_layers") &&
          (value == rows || (*size.value < rows && key != "type_vocab_size")))
        return true;
  return *size.value == rows;
}

void check_vocabulary_size(const TokenTables& tables, const ModelLayout& layout,
                           Diagnostics& diagnostics) {
  const std::vector<Declared> sizes = layout.innermost(Setting::VocabularySize);
  if (tables.empty() || sizes.empty() || !sizes[0].value->is_number_integer()) return;
  for (const auto* table : tables)
    if (may_have_rows(layout.config(), sizes[0], table->second.shape()[0])) return;
  diagnostics.report(
      code::kVocabularySize,
      "config.json has {} = {}, but {} has {} rows; resize it, or correct the config", sizes[0].key,
      sizes[0].value->dump(), tables[0]->first, tables[0]->second.shape()[0]);
}

// Returns the tie flag only if the config states it consistently, since its default varies.
std::optional<bool> declared_tie(const ModelLayout& layout) {
  std::set<bool> flags;
  for (const Declared& flag : layout.declared(Setting::TieFlag))
    if (flag.value->is_boolean()) flags.insert(flag.value->get<bool>());
  return flags.size() == 1 ? std::optional(*flags.begin()) : std::nullopt;
}

// Heads go by many names, but only a head has the embedding's shape outside the layers.
bool has_any_head(const Tensors& tensors, const ModelLayout& layout, const Shape& embedding) {
  return std::ranges::any_of(tensors, [&](const auto& entry) {
    const auto& [name, tensor] = entry;
    if (contains(name, kUsualHead) || layout.is_output_head(name)) return true;
    return !tensor.is_absent() && std::ranges::is_permutation(tensor.shape(), embedding) &&
           !layout.is(name, Mark::InputEmbedding) && !contains_any(name, {"pos", "wpe"}) &&
           name.find_first_of("0123456789") == std::string::npos;
  });
}

// Many models store a tied head a second time. Returns null if headers cannot tell if it is a copy.
std::optional<bool> is_copy(const Tensor& head, const Tensor& embedding) {
  if (embedding.shape() != head.shape()) return false;
  if (embedding.quantized() != nullptr || head.quantized() != nullptr) return std::nullopt;
  if (embedding.data()->traits().digest == head.data()->traits().digest) return true;
  if (brief_origin(*embedding.data()) != brief_origin(*head.data())) return false;
  return std::nullopt;
}

}  // namespace

void check_token_tables(const Tensors& tensors, const ModelLayout& layout,
                        Diagnostics& diagnostics) {
  TokenTables embeddings, heads;
  for (const auto& entry : tensors) {
    const auto& [name, tensor] = entry;
    // Packed weights of a method that graftfs cannot read have shapes that mean nothing.
    if (tensor.is_absent() || tensor.shape().size() != 2 || !is_plain_float(tensor.dtype()))
      continue;
    const bool is_embedding = layout.is(name, Mark::InputEmbedding);
    if ((is_embedding || layout.is(name, Mark::OutputHead)) &&
        !is_beside_language_model(layout.part_of(name)))
      (is_embedding ? embeddings : heads).push_back(&entry);
  }
  check_vocabulary_size(embeddings, layout, diagnostics);
  check_vocabulary_size(heads, layout, diagnostics);

  const std::optional<bool> tied = declared_tie(layout);
  if (!tied || embeddings.empty()) return;
  const auto& [name, embedding] = *embeddings.front();
  if (!*tied && layout.predicts_tokens() == true &&
      !has_any_head(tensors, layout, embedding.shape()))
    diagnostics.report(code::kTiedHead,
                       "config.json has tie_word_embeddings = false, but there is no "
                       "lm_head.weight; copy {} to it, or set the flag to true",
                       name);
  if (!*tied || embeddings.size() != 1 || heads.size() != 1) return;
  const auto& [head_name, head] = *heads.front();
  if (const std::optional<bool> same = is_copy(head, embedding); !same)
    diagnostics.report(code::kUncheckedHead,
                       "config.json has tie_word_embeddings = true, so a loader may ignore {}; "
                       "that is right only if it equals {}",
                       head_name, name);
  else if (!*same && !keeps_tie_flag(layout))
    diagnostics.report(
        code::kTiedHead,
        "config.json has tie_word_embeddings = true, but {} is not a copy of {}, and "
        "a loader may ignore it; set the flag to false, or strip the head",
        head_name, name);
}

}  // namespace graftfs
