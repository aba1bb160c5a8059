#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/error.h"
#include "codec/gguf.h"
#include "overlay/dialect/gguf/block_keys.h"
#include "overlay/dialect/gguf/companions.h"
#include "overlay/dialect/gguf/conversion.h"
#include "overlay/dialect/gguf/repack.h"
#include "overlay/dialect/transformers.h"
#include "overlay/model/layout/end_tokens.h"
#include "overlay/model/layout/experts.h"
#include "overlay/model/layout/family.h"
#include "overlay/model/layout/ties.h"
#include "overlay/model/quant/decoded_weights.h"
#include "overlay/model/quant/repack_weight.h"
#include "overlay/model/quant/stored_weights.h"
#include "overlay/model/sentence_model.h"
#include "overlay/tensor/arithmetic.h"
#include "overlay/tensor/reshape.h"

namespace graftfs {
namespace {

void add_sampling(const Checkpoint& source, GgufModel& gguf) {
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
}

void add_factors(Checkpoint& model, const char* name, const Json& factors) {
  const GgufValue encoded(GgufType::F32, factors);
  add_tensor(model.tensors, name, {Dtype::F32, {factors.size()}, inline_data(*encoded.elements())});
}

// Frequencies with a wavelength that is short for the original context stay. Long ones are divided
// by `factor`, and the ones between are interpolated.
Json llama3_factors(const ModelSettings& settings) {
  constexpr uint64_t kMostPairs = 65'536;
  const uint64_t pairs = settings.count("head_size / 2");
  if (pairs > kMostPairs) fail("config.json: a head has over {} dimensions", 2 * kMostPairs);
  const double base = settings.number("rope.rope_theta"), factor = settings.number("rope.factor");
  const double low = settings.number("rope.low_freq_factor"),
               high = settings.number("rope.high_freq_factor");
  const double context =
      settings.number("rope.original_max_position_embeddings | max_position_embeddings");
  Json factors = Json::array();
  for (uint64_t pair = 0; pair < pairs; ++pair) {
    const double wavelength =
        2 * std::numbers::pi *
        std::pow(base, static_cast<double>(pair) / static_cast<double>(pairs));
    const double kept = std::clamp((context / wavelength - low) / (high - low), 0.0, 1.0);
    factors.push_back(1 / ((1 - kept) / factor + kept));
  }
  return factors;
}

void add_long_rope(const ModelSettings& settings, Checkpoint& model) {
  const uint64_t pairs = settings.count("rotary_size / 2");
  for (const auto& [setting, name] : {std::pair{"rope.long_factor", "rope_factors_long.weight"},
                                      {"rope.short_factor", "rope_factors_short.weight"}}) {
    const Json& factors = settings.find(setting);
    if (!factors.is_array() || factors.size() != pairs)
      fail("config.json: {} must list {} numbers", setting, pairs);
    add_factors(model, name, factors);
  }
  const double context = settings.number("original_max_position_embeddings");
  const double stretch =
      settings.number("rope.factor | max_position_embeddings / original_max_position_embeddings");
  Json scale = settings.find("rope.attention_factor");
  if (scale.is_null())
    scale = stretch > 1 ? std::sqrt(1 + std::log(stretch) / std::log(context)) : 1;
  gguf_of(model).keys.emplace(gguf_of(model).own_key("rope.scaling.attn_factor"),
                              GgufValue(GgufType::F32, scale));
}

// llama.cpp scales YaRN's rotations by 1 + 0.1 ln(factor), and then by this key.
void add_yarn_scale(const ModelSettings& settings, GgufModel& gguf) {
  const double log = std::log(settings.number("rope.factor"));
  const auto scale_at = [&](double weight) { return 1 + 0.1 * weight * std::max(log, 0.0); };
  const auto has = [&](const char* name) { return settings.find(name) > 0; };
  double scale = scale_at(1);
  if (has("rope.attention_factor"))
    scale = settings.number("rope.attention_factor");
  else if (has("rope.mscale") && has("rope.mscale_all_dim"))
    scale =
        scale_at(settings.number("rope.mscale")) / scale_at(settings.number("rope.mscale_all_dim"));
  if (scale != scale_at(1))
    gguf.keys.emplace(gguf.own_key("rope.scaling.attn_factor"),
                      GgufValue(GgufType::F32, scale / (1 + 0.1 * log)));
}

// Llama 3's scaling and LongRoPE are tensors in GGUF: a divisor for each frequency.
void add_rope_factors(const ModelSettings& settings, Checkpoint& model) {
  const Json& type = settings.find("rope.rope_type");
  if (type == "llama3") add_factors(model, "rope_freqs.weight", llama3_factors(settings));
  if (type == "longrope" || type == "su") add_long_rope(settings, model);
}

// Gives a model's tensors llama.cpp's names and layout. Without a mover, quantized weights are
// decoded.
class TensorConverter {
 public:
  TensorConverter(const ModelLayout& layout, const TransformContext& context,
                  const Rotations& rotations, BlockMover* mover, Tensors& result)
      : layout_(layout), context_(context), rotations_(rotations), mover_(mover), result_(result) {}

  void add(const std::string& name, const Tensor& tensor) {
    const auto targets = layout_.names().in_gguf(name);
    if (!targets) {
      if (!layout_.is(name, Mark::Buffer)) ++(layout_.is(name, Mark::Tower) ? of_towers : of_mtp);
      return;
    }
    if (targets->empty())
      fail("llama.cpp's {} has no place for this tensor; `strip` or `rename` it first",
           context_.gguf.architecture());
    if (layout_.is(name, Mark::Mtp) && cut_at_layer(name))
      mtp_blocks = std::max(mtp_blocks, cut_at_layer(name)->number + 1);
    const auto expert = cut_at_expert(name);
    const bool is_rotated = rotations_.tensors.contains(name);
    if (!expert) return place(name, *targets, {prepared(tensor)}, false, is_rotated);
    Stack& stack = stacks_[targets->front().name];
    stack.source = fmt::format("{}N{}", expert->prefix, expert->rest);
    stack.targets = *targets;
    if (std::exchange(stack.is_rotated, is_rotated) != is_rotated && !stack.experts.empty())
      fail("{} gives a Hadamard rotation to only some of these experts", kRotationsFile);
    if (!stack.experts.emplace(expert->number, prepared(tensor)).second)
      fail("that expert is there twice");
  }

  void stack_experts() {
    const uint64_t count = context_.gguf.count("expert_count");
    for (const auto& [name, each] : stacks_) {
      if (each.experts.size() != count || each.experts.rbegin()->first != count - 1)
        fail("{} is there for {}, but the config has {}, numbered from 0", each.source,
             count_of(each.experts.size(), "expert"), count);
      std::vector<Tensor> parts;
      for (const auto& entry : each.experts) parts.push_back(entry.second);
      with_context(each.source, [&, &own = each] {
        place(own.source, own.targets, parts, true, own.is_rotated);
      });
    }
  }

  Names rotated;
  uint64_t mtp_blocks = 0;
  uint64_t of_towers = 0, of_mtp = 0;  // These count the tensors that are left out.

 private:
  struct Stack {
    std::string source;  // With N for the expert's number.
    std::vector<NameMap::GgufName> targets;
    std::map<uint64_t, Tensor> experts;
    bool is_rotated = false;
  };

  Tensor prepared(const Tensor& tensor) const {
    if (mover_ != nullptr && is_encoded(tensor)) return tensor;
    const QuantFormat* format = format_of(tensor);
    if (format == nullptr) return {tensor.dtype(), tensor.shape(), float_data(tensor)};
    if (format->transposed && gguf_family(layout_.model_type()).contains("keeps_mxfp4"))
      return pack_blocks(rows_of(tensor), true);
    return decode(tensor, tensor.dtype());
  }

  void place(const std::string& source, const std::vector<NameMap::GgufName>& targets,
             const std::vector<Tensor>& weights, bool is_stack, bool is_rotated) {
    for (const NameMap::GgufName& target : targets) {
      const auto arrange = [&](const std::vector<Tensor>& parts) {
        Tensor tensor = is_stack ? stack(parts) : parts.front();
        // A rotation mixes the columns, so llama.cpp reorders the input in their stead.
        for (const std::string_view word : target.transforms)
          if (!is_rotated || word != "value_columns") tensor = transformed(word, tensor, context_);
        return tensor;
      };
      Tensor tensor = mover_ != nullptr && std::ranges::any_of(weights, is_encoded)
                          ? mover_->move({source, weights, target, arrange}, layout_,
                                         context_.gguf.architecture(), result_)
                          : arrange(weights);
      const std::string& name = target.name;
      if (is_rotated) rotated.push_back(name);
      if (!takes_part_in_mix(name, tensor)) tensor = cast_tensor(tensor, Dtype::F32);
      add_tensor(result_, name, std::move(tensor));
    }
  }

  const ModelLayout& layout_;
  const TransformContext& context_;
  const Rotations& rotations_;
  BlockMover* mover_;
  Tensors& result_;
  std::map<std::string, Stack> stacks_;
};

std::string one_line(const Json& value) {
  std::string text = dump_json(value);
  std::erase(text, '\n');
  return text;
}

// A family whose attention may look both ways has another entry for that.
const Json& entry_for(const ModelLayout& layout) {
  const Json& family = gguf_family(layout.model_type());
  const std::string other = text_at(family, "bidirectional");
  return !other.empty() &&
                 ModelSettings(layout.config(), family).find("use_bidirectional_attention") == true
             ? gguf_family(other)
             : family;
}

class Converter {
 public:
  Converter(const Checkpoint& source, const ModelLayout& layout, Diagnostics& diagnostics)
      : source_(source),
        layout_(layout),
        diagnostics_(diagnostics),
        family_(entry_for(layout)),
        settings_(layout.config(), family_),
        gguf_(result_.header.emplace<GgufModel>()) {}

  Checkpoint run(BlockMover* mover) && {
    choose_rope();
    check_assumptions();
    check_window();
    write_keys();
    add_sampling(source_, gguf_);
    add_embedding_modules(source_, result_, diagnostics_);
    add_tensors(mover);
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
    if (const Json* period = find_path(family_, "period")) write_layer_kinds(*period);
    add_rope_factors(settings_, result_);
    if (family_.contains("scales_yarn")) add_yarn_scale(settings_, gguf_);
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

  void check_assumptions() {
    for (const auto& [name, allowed] : family_.at("assumes").items()) {
      const Json& value = settings_.find(name);
      if (value.is_null() || std::ranges::count(allowed, value) > 0) continue;
      if (const Json& ratio = family_.at("moot_at_one").value(name, Json());
          ratio.is_string() && settings_.evaluate(ratio.get<std::string>()) == 1)
        continue;
      diagnostics_
          .report(code::kIgnoredSetting,
                  "would answer differently, since it computes as if {} were {}, and not {:.100}",
                  name, allowed.empty() ? "unset" : one_line(allowed.front()), one_line(value))
          .concerning({Loader::LlamaCpp});
    }
    if (family_.contains("advice")) diagnostics_.add({code::kLongContext, family_.at("advice")});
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
    for (const GgufType type : kListedGgufTypes) {
      const Json listed = family_.value(gguf_type_name(type), Json::object());
      for (const auto& entry : listed.items()) {
        const std::string expression = entry.value();
        if (const Json value = settings_.evaluate(expression); !value.is_null())
          gguf_.keys.emplace(
              gguf_.own_key(entry.key()),
              with_context("config.json: " + expression, [&] { return GgufValue(type, value); }));
      }
    }
    const uint64_t layers = settings_.count("num_hidden_layers");
    if (layers > kMaxGgufLayers)
      fail("llama.cpp reads at most {} layers, and not {}", kMaxGgufLayers, layers);
    // Only a model's own code reads the second of these.
    if (settings_.find("is_causal") == false ||
        (settings_.find("use_bidirectional_attention") == true &&
         (family_.contains("is_encoder") || !settings_.find("auto_map").is_null())))
      gguf_.keys.emplace(gguf_.own_key("attention.causal"), GgufValue(GgufType::Bool, false));
  }

  void write_layer_kinds(const Json& period) {
    // A list that has a key of its own does not get in the way of builds that read the period.
    if (period.at("list") != period.at("key") && settings_.find("layer_types").is_array())
      gguf_.keys.emplace(gguf_.own_key(text_at(period, "list")),
                         GgufValue(GgufType::Bool, std::vector(gguf_.count("block_count"), false)));
    set_full_layers(gguf_, period, full_by_config(period, gguf_.layers()), diagnostics_);
  }

  std::vector<bool> full_by_config(const Json& period, uint64_t layers) const {
    const Json& types = settings_.find("layer_types");
    if (!types.is_array()) {
      const std::string from = period.at("from");
      return every_so_many(settings_.evaluate(from).is_null() ? period.at("usual").get<uint64_t>()
                                                              : settings_.count(from),
                           layers);
    }
    if (types.size() != layers)
      fail("config.json: layer_types lists {} of {} layers", types.size(), layers);
    std::vector<bool> is_full;
    for (const Json& type : types) is_full.push_back(type == "full_attention");
    return is_full;
  }

  void add_tensors(BlockMover* mover) {
    Tensors& tensors = result_.tensors;
    const TransformContext context{settings_, gguf_};
    const Rotations rotations = find_rotations(source_, diagnostics_);
    TensorConverter named(layout_, context, rotations, mover, tensors);
    for (const auto& entry : source_.tensors)
      with_context(entry.first, [&] { named.add(entry.first, entry.second); });
    named.stack_experts();
    write_rotations(result_, rotations, named.rotated, diagnostics_);
    // llama.cpp would take the embedding for a missing head, which an embedding model never uses.
    const bool needs_head = !Ties(source_.tensors, layout_).are_on() &&
                            !source_.files.contains(kSentenceModulesFile) &&
                            gguf_.count(kPoolingKey) == 0;
    for (const auto& [name, what] :
         {std::pair{"token_embd.weight", "embedding"},
          {"output_norm.weight", "final norm"},
          {needs_head ? "output.weight" : "token_embd.weight", "output head, and does not tie it"}})
      if (!tensors.contains(name)) fail("the model has no {}", what);
    if (named.mtp_blocks > 0) {
      gguf_.set_count(kMtpBlocksKey, named.mtp_blocks);
      gguf_.set_count("block_count", gguf_.count("block_count") + named.mtp_blocks);
    }
    if (named.of_towers > 0)
      diagnostics_.report(code::kStepNote,
                          "left out {} of vision and audio; graftfs makes no mmproj",
                          count_of(named.of_towers, "tensor"));
    if (named.of_mtp > 0)
      diagnostics_.report(code::kStepNote, "left out {} of MTP, which llama.cpp does not run here",
                          count_of(named.of_mtp, "tensor"));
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
    // Where the name has "phi3" in it, llama.cpp drops the spaces after special tokens.
    std::string name = gguf_.architecture();
    if (name == "phi3" && !tokenizer.strips_like_phi3) name = "phi";
    gguf_.keys.emplace("general.name", GgufValue(GgufType::String, name));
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
