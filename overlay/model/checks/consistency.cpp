#include <fmt/core.h>
#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <vector>
#include "base/error.h"
#include "base/text.h"
#include "codec/safetensors.h"
#include "overlay/dialect/gguf/checks.h"
#include "overlay/model/checkpoint.h"
#include "overlay/model/checks/checks.h"
#include "overlay/model/layout/model_layout.h"
#include "overlay/model/layout/ties.h"
#include "overlay/model/quant/stored_weights.h"
#include "overlay/source/file_names.h"
#include "overlay/tensor/origins.h"

namespace graftfs {
namespace {

// A warning for each file that a loader needs and that is only a Git LFS pointer.
std::vector<std::string> find_lfs_pointers(const Checkpoint& checkpoint) {
  constexpr uint64_t kLongestPointer = 1024;
  std::vector<std::string> warnings;
  for (const auto& [name, file] : checkpoint.files) {
    // The Hub sends what a pointer stands for.
    if (!file.folder || file.folder->is_remote() || stands_for_weights(name) ||
        !contains_any(name, {"token", "vocab", "merges", "model", ".json", ".jinja"}))
      continue;
    const DataPtr data = file.open(name);
    if (data->size() <= kLongestPointer && read_all(*data).starts_with(kLfsPointerStart))
      warnings.push_back(fmt::format(
          "{}/{} is a Git LFS pointer, not the file itself; fetch it with `git lfs pull`",
          file.folder->label(), name));
  }
  return warnings;
}

// By the module that holds both the experts and their router.
std::map<std::string_view, uint64_t> expert_counts(const Tensors& tensors,
                                                   const Architecture& architecture) {
  std::map<std::string_view, uint64_t> counts;
  for (const auto& [name, tensor] : tensors) {
    uint64_t count = 0;
    if (const auto expert = cut_at_expert(name))
      count = expert->number + 1;
    else if (!tensor.is_absent() && is_stacked_experts(architecture, name, tensor))
      count = tensor.shape().front();
    const size_t end = std::min(name.find(".experts."), name.find(".switch_mlp."));
    if (count == 0 || end == std::string::npos) continue;
    uint64_t& known = counts[std::string_view(name).substr(0, end)];
    known = std::max(known, count);
  }
  return counts;
}

// A router that scores more or fewer experts than its layer has.
std::optional<std::string> router_mismatch(const Tensors& tensors,
                                           const Architecture& architecture) {
  // In a family that the table lacks, a router may have further outputs.
  if (architecture.guess("")) return std::nullopt;
  for (const auto& [block, count] : expert_counts(tensors, architecture)) {
    for (const char* module : {"gate", "gate.wg", "router", "router.gate", "router.proj"}) {
      const auto router = tensors.find(fmt::format("{}.{}.weight", block, module));
      if (router == tensors.end() || router->second.is_absent()) continue;
      const auto& [name, weight] = *router;
      if (weight.shape().size() != 2 || weight.shape().front() == count ||
          architecture.is(name, Mark::ByExpertAndMore) ||
          architecture.is(name, Mark::ByExpertColumns))
        continue;
      return fmt::format(
          "{} routes to {}, but {} has {}; the experts step prunes both, and the config", name,
          count_of(weight.shape().front(), "expert"), block, count);
    }
  }
  return std::nullopt;
}

using TensorEntry = Tensors::value_type;

// An adapter holds only the layers it changes, often beside its base's config.
bool is_adapter_checkpoint(const Checkpoint& checkpoint) {
  return checkpoint.stem.starts_with("adapter") ||
         std::ranges::all_of(checkpoint.tensors, [](const TensorEntry& entry) {
           return contains(entry.first, "lora");
         });
}

// Packed weights of a method that graftfs cannot read have shapes that mean nothing.
bool is_readable_matrix(const Tensor& tensor) {
  return !tensor.is_absent() && tensor.shape().size() == 2 && is_plain_float(tensor.dtype());
}

// The tensors that have a row for each token.
struct TokenTables {
  std::vector<const TensorEntry*> embeddings, heads;

  TokenTables(const Tensors& tensors, const Architecture& architecture) {
    for (const TensorEntry& entry : tensors) {
      if (!is_readable_matrix(entry.second)) continue;
      const bool embedding = architecture.is(entry.first, Mark::InputEmbedding);
      if ((embedding || architecture.is(entry.first, Mark::OutputHead)) &&
          !is_beside_language_model(entry.first))
        (embedding ? embeddings : heads).push_back(&entry);
    }
  }
};

std::vector<const Json*> config_levels(const Json& config) {
  const Json* text = find_path(config, "text_config");
  if (text != nullptr && text->is_object()) return {text, &config};
  return {&config};
}

std::optional<std::string> vocabulary_mismatch(const std::vector<const TensorEntry*>& tables,
                                               const Json& config) {
  const Json* declared = find_path(config, "text_config.vocab_size");
  if (declared == nullptr) declared = find_path(config, "vocab_size");
  if (tables.empty() || declared == nullptr || !declared->is_number_integer()) return std::nullopt;
  for (const TensorEntry* table : tables) {
    const uint64_t rows = table->second.shape().front();
    if (*declared == rows) return std::nullopt;
    // Padding, a second vocabulary and image tokens add rows that vocab_size does not count.
    for (const Json* level : config_levels(config)) {
      for (const auto& [key, value] : level->items()) {
        if (key == "vocab_size" || (!contains(key, "vocab") && key != "cross_attention_layers"))
          continue;
        if (value == rows || (*declared < rows && key != "type_vocab_size")) return std::nullopt;
      }
    }
  }
  return fmt::format(
      "config.json has vocab_size = {}, but {} has {} rows; resize it, or correct the config",
      declared->dump(), tables.front()->first, tables.front()->second.shape().front());
}

// Null unless the config states it and agrees with itself: the default depends on the model.
std::optional<bool> declared_tie(const Json& config) {
  std::optional<bool> tied;
  for (const Json* level : config_levels(config)) {
    const Json* flag = find_path(*level, "tie_word_embeddings");
    if (flag == nullptr || !flag->is_boolean()) continue;
    if (tied && *tied != flag->get<bool>()) return std::nullopt;
    tied = flag->get<bool>();
  }
  return tied;
}

// Backbones and classifiers have no use for a head.
bool predicts_tokens(const Json& config) {
  const Json* classes = find_path(config, "architectures");
  if (classes == nullptr || !classes->is_array() || classes->empty()) return true;
  return std::ranges::any_of(*classes, [](const Json& name) {
    const std::string text = name.is_string() ? name.get<std::string>() : "";
    return text.ends_with("ForCausalLM") || text.ends_with("LMHeadModel") ||
           text.ends_with("ForConditionalGeneration");
  });
}

// Heads go by many names, but only a head has the embedding's shape outside the layers.
bool has_any_head(const Tensors& tensors, const Architecture& architecture,
                  const Shape& embedding) {
  return std::ranges::any_of(tensors, [&](const TensorEntry& entry) {
    const auto& [name, tensor] = entry;
    if (contains(name, "lm_head") || architecture.is_output_head(name)) return true;
    return !tensor.is_absent() && std::ranges::is_permutation(tensor.shape(), embedding) &&
           !architecture.is(name, Mark::InputEmbedding) &&
           name.find_first_of("0123456789") == std::string::npos && !contains(name, "pos") &&
           !contains(name, "wpe");
  });
}

enum class HeadCopy : uint8_t { Same, Unknown, Different };

// Many published models store a tied head a second time, which headers cannot tell from another.
HeadCopy compare_head(const TokenTables& tables) {
  if (tables.embeddings.size() != 1 || tables.heads.size() != 1) return HeadCopy::Same;
  const Tensor &embedding = tables.embeddings.front()->second, &head = tables.heads.front()->second;
  if (embedding.shape() != head.shape()) return HeadCopy::Different;
  if (embedding.quantized() != nullptr || head.quantized() != nullptr) return HeadCopy::Unknown;
  if (embedding.data()->traits().digest == head.data()->traits().digest) return HeadCopy::Same;
  return brief_origin(*embedding.data()) == brief_origin(*head.data()) ? HeadCopy::Unknown
                                                                       : HeadCopy::Different;
}

std::optional<std::string> tie_mismatch(const Tensors& tensors, const TokenTables& tables,
                                        const Architecture& architecture) {
  const Json& config = architecture.config();
  const std::optional<bool> tied = declared_tie(config);
  if (!tied || tables.embeddings.empty()) return std::nullopt;
  const auto& [name, embedding] = *tables.embeddings.front();
  if (*tied && !keeps_tie_flag(architecture) && compare_head(tables) == HeadCopy::Different)
    return fmt::format(
        "config.json has tie_word_embeddings = true, but {} is not a copy of {}, and a loader may "
        "ignore it; set the flag to false, or strip the head",
        tables.heads.front()->first, name);
  if (!*tied && predicts_tokens(config) && !has_any_head(tensors, architecture, embedding.shape()))
    return fmt::format(
        "config.json has tie_word_embeddings = false, but there is no lm_head.weight; copy {} to "
        "it, or set the flag to true",
        name);
  return std::nullopt;
}

// A config that is no object is as good as none. One that cannot be read is a warning.
Json config_to_check(const Checkpoint& checkpoint, std::vector<std::string>& warnings) {
  try {
    if (Json config = checkpoint.read_json(); config.is_object()) return config;
  } catch (const Error& error) {
    warnings.emplace_back(error.what());
  }
  return Json::object();
}

}  // namespace

std::vector<std::string> find_mismatches(const Checkpoint& checkpoint,
                                         const Architecture& architecture) {
  if (checkpoint.gguf) return gguf_mismatches(checkpoint);
  std::vector<std::string> warnings;
  if (is_adapter_checkpoint(checkpoint)) return warnings;
  const Json config = config_to_check(checkpoint, warnings);
  if (warnings.empty()) warnings = quantization_conflicts(checkpoint, architecture);
  for (std::string& warning : numbering_mismatches(checkpoint.tensors, architecture))
    warnings.push_back(std::move(warning));
  std::ranges::move(find_lfs_pointers(checkpoint), std::back_inserter(warnings));
  const TokenTables tables(checkpoint.tensors, architecture);
  for (const auto& warning :
       {vocabulary_mismatch(tables.embeddings, config), vocabulary_mismatch(tables.heads, config),
        tie_mismatch(checkpoint.tensors, tables, architecture),
        router_mismatch(checkpoint.tensors, architecture)})
    if (warning) warnings.push_back(*warning);
  return warnings;
}

std::vector<std::string> possible_mismatches(const Checkpoint& checkpoint,
                                             const Architecture& architecture) {
  if (declared_tie(architecture.config()) != true) return {};
  const TokenTables tables(checkpoint.tensors, architecture);
  if (compare_head(tables) != HeadCopy::Unknown) return {};
  return {fmt::format(
      "config.json has tie_word_embeddings = true, so a loader may ignore {}; that is right only "
      "if it equals {}",
      tables.heads.front()->first, tables.embeddings.front()->first)};
}

}  // namespace graftfs
