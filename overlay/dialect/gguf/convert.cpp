#include <fmt/format.h>
#include <algorithm>
#include <cmath>
#include <numbers>
#include "base/error.h"
#include "overlay/dialect/gguf/conversion.h"
#include "overlay/dialect/gguf/gguf_model.h"
#include "overlay/dialect/gguf/mix.h"
#include "overlay/model/checkpoint.h"
#include "overlay/model/layout/family.h"
#include "overlay/model/layout/model_layout.h"
#include "overlay/model/layout/ties.h"
#include "overlay/model/norm_convention.h"
#include "overlay/model/quant/blocks.h"
#include "overlay/model/quant/config_update.h"
#include "overlay/model/quant/decode.h"
#include "overlay/tensor/arithmetic.h"
#include "overlay/tensor/reshape.h"

namespace graftfs {
namespace {

void add_factors(Checkpoint& model, const char* name, const Json& factors) {
  const GgufValue encoded(GgufType::F32, factors);
  add_tensor(model.tensors, name, {Dtype::F32, {factors.size()}, inline_data(*encoded.elements())});
}

// Waves that are short for the old context stay, long ones slow down by `factor`, and those between
// get a blend.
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
  model.gguf->keys.emplace(model.gguf->own_key("rope.scaling.attn_factor"),
                           GgufValue(GgufType::F32, scale));
}

// Llama 3's scaling and LongRoPE are tensors in GGUF: a divisor for each frequency.
void add_rope_factors(const ModelSettings& settings, Checkpoint& model) {
  const Json& type = settings.find("rope.rope_type");
  if (type == "llama3") add_factors(model, "rope_freqs.weight", llama3_factors(settings));
  if (type == "longrope" || type == "su") add_long_rope(settings, model);
}

struct GgufTensors {
  Tensors tensors;
  uint64_t mtp_blocks = 0;
  uint64_t of_towers = 0, of_mtp = 0;  // Left out.
};

bool take_prefix(std::string_view& name, std::string_view prefix) {
  if (!name.starts_with(prefix)) return false;
  name.remove_prefix(prefix.size());
  return true;
}

class GgufNamer {
 public:
  GgufNamer(const Architecture& architecture, const Json& family, const TransformContext& context)
      : architecture_(architecture),
        family_(family),
        context_(context),
        layers_(context.gguf.count("block_count")) {}

  void add(const std::string& name, const Tensor& tensor) {
    // Old checkpoints store this buffer.
    if (name.ends_with("rotary_emb.inv_freq")) return;
    std::string_view rest = name;
    while (take_prefix(rest, "model.") || take_prefix(rest, "language_model.")) continue;
    const bool is_mtp = family_.contains("mtp") && take_prefix(rest, "mtp.");
    if (architecture_.is(name, Mark::Tower)) {
      ++result_.of_towers;
    } else if (!is_mtp && architecture_.is_mtp(name)) {
      ++result_.of_mtp;
    } else if (const auto layer = cut_at_number(
                   rest, [](std::string_view prefix) { return prefix == "layers"; })) {
      if (is_mtp) result_.mtp_blocks = std::max(result_.mtp_blocks, layer->number + 1);
      add_to_block(layer->number + (is_mtp ? layers_ : 0), "layer",
                   layer->rest.substr(!layer->rest.empty()), tensor);
    } else if (is_mtp) {
      add_to_block(layers_, "mtp", rest, tensor);
    } else {
      place("", rule_for("tensors", rest), plain(tensor));
    }
  }

  GgufTensors finish() && {
    const uint64_t count = context_.gguf.count("expert_count");
    for (const auto& [where, experts] : experts_) {
      const auto& [lead, name] = where;
      if (experts.size() != count || experts.rbegin()->first != count - 1)
        fail("{}{} is there for {}, but the config has {}, numbered from 0", lead, name,
             count_of(experts.size(), "expert"), count);
      std::vector<Tensor> parts;
      for (const auto& entry : experts) parts.push_back(entry.second);
      place(lead, rule_for("layer", name), with_context(lead + name, [&] { return stack(parts); }));
    }
    return std::move(result_);
  }

 private:
  struct Rule {
    std::string_view results, suffix;
  };

  Rule rule_for(const char* section, std::string_view name) const {
    const std::string_view module = name.ends_with(".bias") ? parent_of(name) : module_of(name);
    const std::string_view suffix = name.substr(module.size());
    const Json &rules = family_.at(section), &biases = family_.at("biases");
    if (const auto found = rules.find(module); found != rules.end()) {
      const std::string_view results = found->get_ref<const std::string&>();
      if (suffix != ".bias" ||
          std::ranges::count(biases, Json(results.substr(0, results.find(' ')))) > 0)
        return {results, suffix};
    }
    fail("llama.cpp's {} has no place for this tensor; `strip` or `rename` it first",
         context_.gguf.architecture());
  }

  Tensor plain(const Tensor& tensor) const {
    const QuantFormat* format = format_of(tensor);
    if (format == nullptr) return {tensor.dtype(), tensor.shape(), float_data(tensor)};
    if (format->transposed && family_.contains("keeps_mxfp4"))
      return repacked_mxfp4(*tensor.quantized());
    return decoded(tensor, tensor.dtype());
  }

  void add_to_block(uint64_t block, const char* section, std::string_view name,
                    const Tensor& tensor) {
    const std::string lead = fmt::format("{}.{}.", kBlockPrefix, block);
    const auto expert = cut_at_expert(name);
    if (!expert) return place(lead, rule_for(section, name), plain(tensor));
    const std::string shared = fmt::format("{}N{}", expert->prefix, expert->rest);
    rule_for(section, shared);
    if (!experts_[{lead, shared}].emplace(expert->number, plain(tensor)).second)
      fail("that expert is there twice");
  }

  void place(std::string_view lead, const Rule& rule, const Tensor& source) {
    for (const std::string_view result : split_at(rule.results, ", ")) {
      const std::vector<std::string_view> words = split_at(result, " ");
      std::string name = fmt::format("{}{}{}", lead, words.front(),
                                     words.front().ends_with(rule.suffix) ? "" : rule.suffix);
      Tensor tensor = source;
      for (const std::string_view word : std::span(words).subspan(1))
        tensor = transformed(word, tensor, context_);
      if (!takes_part_in_mix(name, tensor)) tensor = cast_tensor(tensor, Dtype::F32);
      add_tensor(result_.tensors, std::move(name), std::move(tensor));
    }
  }

  const Architecture& architecture_;
  const Json& family_;
  const TransformContext& context_;
  uint64_t layers_;
  // By the block's prefix and the name with N for the number.
  std::map<std::pair<std::string, std::string>, std::map<uint64_t, Tensor>> experts_;
  GgufTensors result_;
};

// A model's tensors under llama.cpp's names and in its layout, with quantized weights decoded.
// `family` is an entry of gguf_family. Throws for a tensor that has no place there.
GgufTensors rename_for_gguf(const Tensors& tensors, const Architecture& architecture,
                            const Json& family, const TransformContext& context) {
  GgufNamer namer(architecture, family, context);
  for (const auto& entry : tensors)
    with_context(entry.first, [&] { namer.add(entry.first, entry.second); });
  return std::move(namer).finish();
}

// llama.cpp's own limit.
constexpr uint64_t kMaxGgufLayers = 512;

std::string one_line(const Json& value) {
  std::string text = dump_json(value);
  std::erase(text, '\n');
  return text;
}

class Converter {
 public:
  Converter(const Checkpoint& source, const Architecture& architecture)
      : source_(source),
        architecture_(architecture),
        family_(gguf_family(architecture.model_type())),
        settings_(architecture.config(), family_),
        gguf_(result_.model.gguf.emplace()) {}

  Conversion run() && {
    if (architecture_.has("mlx_shifts_norms") && has_mlx_norms(source_) == true)
      fail("this model's norms and convolutions are in MLX's form; start from the Hub's layout");
    choose_rope();
    check_assumptions();
    write_keys();
    add_tensors();
    add_rope_factors(settings_, result_.model);
    add_tokenizer();
    return std::move(result_);
  }

 private:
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
      result_.misreads.push_back(fmt::format(
          "llama.cpp would answer differently, since it computes as if {} were {}, and not {:.100}",
          name, allowed.empty() ? "unset" : one_line(allowed.front()), one_line(value)));
    }
    if (family_.contains("advice")) result_.advice.push_back(family_.at("advice"));
    const Json& window = settings_.find("sliding_window");
    if (family_.contains("ignores_window") && window.is_number() &&
        window < settings_.find("max_position_embeddings"))
      result_.advice.push_back(
          fmt::format("llama.cpp ignores this family's sliding window, so it answers differently "
                      "past {} tokens",
                      one_line(window)));
  }

  void write_keys() {
    gguf_.keys.emplace(kGgufArchitectureKey,
                       GgufValue(GgufType::String, family_.at("architecture")));
    gguf_.keys.emplace("general.type", GgufValue(GgufType::String, "model"));
    gguf_.mode =
        source_.files.at(std::string(kConfigFile)).open(std::string(kConfigFile))->traits().mode;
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
    if (const Json* period = find_path(family_, "period"))
      set_period(gguf_, *period, full_layers(*period, layers));
  }

  std::vector<bool> full_layers(const Json& period, uint64_t layers) const {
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

  void add_tensors() {
    GgufTensors named =
        rename_for_gguf(source_.tensors, architecture_, family_, {settings_, gguf_});
    Tensors& tensors = result_.model.tensors = std::move(named.tensors);
    // llama.cpp would take the embedding for a missing head.
    const bool needs_head = !Ties(source_.tensors, architecture_).are_on();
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
      result_.notes.push_back(
          fmt::format("left out {} of vision and audio; graftfs makes no mmproj",
                      count_of(named.of_towers, "tensor")));
    if (named.of_mtp > 0)
      result_.notes.push_back(fmt::format("left out {} of MTP, which llama.cpp does not run here",
                                          count_of(named.of_mtp, "tensor")));
  }

  void add_tokenizer() {
    const uint64_t count = settings_.count("vocab_size");
    for (const char* name : {"token_embd.weight", "output.weight"}) {
      const auto table = result_.model.tensors.find(name);
      if (table == result_.model.tensors.end()) continue;
      const Shape& shape = table->second.shape();
      if (shape.size() != 2 || shape[0] < count)
        fail("config.json has vocab_size {}, but {} would be {}", count, name, shape_text(shape));
      table->second = cut(table->second, 0, 0, count);
    }
    TokenizerKeys tokenizer = tokenizer_keys(source_, settings_);
    gguf_.keys.merge(tokenizer.keys);
    gguf_.mode &= tokenizer.mode;
    gguf_.unknown_pre = tokenizer.unknown_pre;
    std::ranges::move(tokenizer.notes, std::back_inserter(result_.notes));
    std::ranges::move(tokenizer.advice, std::back_inserter(result_.advice));
    // Where the name has "phi3" in it, llama.cpp drops the spaces after special tokens.
    std::string name = gguf_.architecture();
    if (name == "phi3" && !tokenizer.strips_like_phi3) name = "phi";
    gguf_.keys.emplace("general.name", GgufValue(GgufType::String, name));
  }

  const Checkpoint& source_;
  const Architecture& architecture_;
  Json family_;
  ModelSettings settings_;
  Conversion result_;
  GgufModel& gguf_;
};

}  // namespace

Conversion convert_to_gguf(const Checkpoint& source, const Architecture& architecture) {
  if (source.read_json().empty()) fail("GGUF needs the model's config.json");
  return Converter(source, architecture).run();
}

}  // namespace graftfs
