#include <fmt/format.h>

#include <algorithm>

#include "base/error.h"
#include "codec/gguf.h"
#include "overlay/dialect/gguf/companions.h"
#include "overlay/dialect/gguf/conversion.h"
#include "overlay/dialect/gguf/repack.h"
#include "overlay/dialect/transformers.h"
#include "overlay/model/layout/end_tokens.h"
#include "overlay/model/layout/family.h"
#include "overlay/model/quant/decoded_weights.h"
#include "overlay/model/quant/stored_weights.h"
#include "overlay/model/sentence_model.h"
#include "overlay/tensor/reshape.h"

namespace graftfs {
namespace {

void add_sampling(const Checkpoint& source, const Json& family, GgufModel& gguf) {
  // Each key after "general.sampling.", with its name in the file. The first that is there wins.
  constexpr auto kSampling = std::to_array<std::tuple<const char*, const char*, GgufType>>({
      {"temp", "temperature", GgufType::F32},
      {"top_k", "top_k", GgufType::I32},
      {"top_p", "top_p", GgufType::F32},
      {"min_p", "min_p", GgufType::F32},
      {"penalty_repeat", "penalty_repeat", GgufType::F32},
      {"penalty_repeat", "repetition_penalty", GgufType::F32},
      {"penalty_last_n", "penalty_last_n", GgufType::I32},
      {"xtc_probability", "xtc_probability", GgufType::F32},
      {"xtc_threshold", "xtc_threshold", GgufType::F32},
      {"mirostat", "mirostat", GgufType::I32},
      {"mirostat_tau", "mirostat_tau", GgufType::F32},
      {"mirostat_eta", "mirostat_eta", GgufType::F32},
      {"sequence", "sequence", GgufType::String},
  });
  Json config = source.try_read_json(kGenerationConfigFile);
  // llama.cpp takes the likeliest token at a temperature of 0.
  if (value_at(config, "do_sample") == false) config["temperature"] = 0;
  for (const auto& [key, name, type] : kSampling)
    if (const Json& value = value_at(config, name); !value.is_null() && !value.is_array())
      gguf.keys.emplace(fmt::format("general.sampling.{}", key),
                        with_context(fmt::format("{}: {}", kGenerationConfigFile, name),
                                     [&, own = type] { return GgufValue(own, value); }));
  if (const Json& ids = value_at(config, "suppress_tokens");
      family.contains("suppresses_tokens") && ids.is_array() && !ids.empty())
    gguf.keys.emplace("tokenizer.ggml.suppress_tokens",
                      with_context(fmt::format("{}: suppress_tokens", kGenerationConfigFile),
                                   [&] { return GgufValue(GgufType::I32, ids); }));
}

class Converter {
 public:
  Converter(const Checkpoint& source, const ModelLayout& layout, Diagnostics& diagnostics)
      : source_(source),
        layout_(layout),
        diagnostics_(diagnostics),
        family_(gguf_entry_for(layout)),
        settings_(layout.config(), family_),
        gguf_(result_.header.emplace<GgufModel>()) {}

  Checkpoint run(BlockMover* mover) && {
    choose_rope();
    check_assumptions(family_, settings_, diagnostics_);
    check_window();
    write_keys();
    add_sampling(source_, family_, gguf_);
    add_embedding_modules(source_, result_, diagnostics_);
    add_converted_tensors(source_, layout_, settings_, mover, result_, diagnostics_);
    write_positions();
    add_tokenizer();
    return std::move(result_);
  }

  Checkpoint run_on_settings() && {
    choose_rope();
    write_keys();
    write_positions();
    return std::move(result_);
  }

 private:
  void write_positions() {
    write_layer_kinds(family_, layout_, settings_, gguf_, diagnostics_);
    add_rope_factors(family_, settings_, result_);
  }

  void choose_rope() {
    const Json& type = settings_.find("rope.rope_type");
    const Json* patch =
        type.is_string() ? find_path(family_.at("rope"), type.get<std::string>()) : nullptr;
    if (patch == nullptr)
      fail("llama.cpp's {} has no RoPE of the type {:.100}",
           family_.at("architecture").get<std::string>(), one_line(type));
    family_.merge_patch(Json(*patch));
  }

  // Whether one of Qwen's layers has the sliding window.
  bool switches_window_on() const {
    if (!family_.contains("window_from") || settings_.find("use_sliding_window") != true)
      return false;
    if (const Json& types = settings_.find("layer_types"); types.is_array())
      return std::ranges::count(types, Json("sliding_attention")) > 0;
    return settings_.evaluate(text_at(family_, "window_from")) <
           settings_.count("num_hidden_layers");
  }

  void check_window() {
    const Json& window = settings_.find("sliding_window");
    if (!window.is_number() || window >= settings_.find("max_position_embeddings")) return;
    if (const bool is_on = switches_window_on(); is_on || family_.contains("ignores_window"))
      diagnostics_.report(is_on ? code::kIgnoredSetting : code::kLongContext,
                          "llama.cpp ignores this family's sliding window{}, so it answers "
                          "differently past {} tokens",
                          is_on ? ", which use_sliding_window switches on" : "", one_line(window));
  }

  void write_keys() {
    gguf_.keys.emplace(kGgufArchitectureKey,
                       GgufValue(GgufType::String, family_.at("architecture")));
    gguf_.keys.emplace("general.type", GgufValue(GgufType::String, "model"));
    gguf_.mode =
        source_.files.at(std::string(kConfigFile)).open(std::string(kConfigFile))->traits().mode;
    for (const auto& [name, file] : source_.files)
      if (changes_answers(name)) gguf_.mode &= file.open(name)->traits().mode;
    write_listed_keys(family_, settings_, gguf_);
    const uint64_t layers = settings_.count("num_hidden_layers");
    if (layers > kMaxGgufLayers)
      fail("llama.cpp reads at most {} layers, and not {}", kMaxGgufLayers, layers);
    // Only a model's own code reads the second of these.
    if (settings_.find("is_causal") == false ||
        (settings_.find("use_bidirectional_attention") == true &&
         (family_.contains("is_encoder") || !settings_.find("auto_map").is_null())))
      gguf_.keys.emplace(gguf_.own_key("attention.causal"), GgufValue(GgufType::Bool, false));
  }

  void add_tokenizer() {
    const uint64_t count = settings_.count("vocab_size");
    for (const char* name : {"token_embd.weight", "output.weight"}) {
      const auto table = result_.tensors.find(name);
      if (table == result_.tensors.end()) continue;
      const Shape& shape = table->second.shape();
      if (shape.size() != 2 || shape[0] < count)
        fail("config.json has vocab_size {}, but {} would be {}", count, name, shape_text(shape));
      table->second = cut(table->second, 0, 0, count);
    }
    TokenizerKeys tokenizer = tokenizer_keys(source_, settings_);
    gguf_.keys.merge(tokenizer.keys);
    gguf_.mode &= tokenizer.mode;
    gguf_.unknown_pre = tokenizer.unknown_pre;
    diagnostics_.add(tokenizer.diagnostics);
    set_model_name(source_, tokenizer.strips_like_phi3, gguf_);
  }

  const Checkpoint& source_;
  const ModelLayout& layout_;
  Diagnostics& diagnostics_;
  Json family_;
  ModelSettings settings_;
  Checkpoint result_{.dialect = &llama_cpp_dialect()};
  GgufModel& gguf_;
};

Checkpoint convert_to_gguf(const Checkpoint& source, const ModelLayout& layout, BlockMover* mover,
                           Diagnostics& diagnostics) {
  if (source.read_json().empty()) fail("GGUF needs the model's config.json");
  if (layout.model_type().empty()) fail("GGUF needs a config.json with a model_type");
  if (gguf_family(layout.model_type()).empty()) {
    Names known;
    for (const auto& entry : gguf_table().items())
      if (!gguf_family(entry.key()).empty() && !entry.key().starts_with('~'))
        known.push_back(entry.key());
    fail("graftfs cannot make GGUF of the model_type '{:.100}'; it knows {}", layout.model_type(),
         fmt::join(known, ", "));
  }
  return Converter(source, layout, diagnostics).run(mover);
}

}  // namespace

bool changes_answers(std::string_view file) {
  return is_one_of(file, {kGenerationConfigFile, kRotationsFile, kEmbeddingConfigFile}) ||
         describes_sentence_model(file);
}

Checkpoint converted_for_llama_cpp(Checkpoint model, Diagnostics& diagnostics) {
  return converted_for_llama_cpp(std::move(model), nullptr, diagnostics);
}

Checkpoint converted_for_llama_cpp(Checkpoint model, BlockMover* mover, Diagnostics& diagnostics) {
  refuse_unknown_quantization(model);
  for (const auto& [name, tensor] : model.tensors) tensor.dtype();  // An absent tensor throws.
  const std::optional<Loader> named = std::exchange(model.loader, Loader::LlamaCpp);
  const ModelLayout layout(model);
  Diagnostics found;
  check_against_config(model, layout, found);
  // The notes concern the source's loaders, and not llama.cpp. Weights that `repack` has restored,
  // or that have come back from MLX, are no longer in the config.
  std::erase_if(found.all, [&](const Diagnostic& each) {
    return each.is_note() ||
           ((mover != nullptr || model.is_converted) && each.code == code::kQuantizationConfig);
  });
  for (Diagnostic& each : found.all) {
    if (each.code != code::kUnusedWeights) continue;
    each.code = code::kBrokenResult;
    each.text = "llama.cpp may use weights that the source does not: " + each.text;
  }
  diagnostics.add(found);
  drop_leftover_scales(model.tensors);
  Checkpoint converted = convert_to_gguf(model, layout, mover, diagnostics);
  converted.loader = named;
  converted.allowed = std::move(model.allowed);
  return converted;
}

Checkpoint settings_for_llama_cpp(const Checkpoint& model, const ModelLayout& layout) {
  Diagnostics unheard;
  return Converter(model, layout, unheard).run_on_settings();
}

}  // namespace graftfs
