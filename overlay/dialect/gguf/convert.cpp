#include "overlay/dialect/gguf/convert.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/error.h"
#include "overlay/dialect/gguf/naming.h"
#include "overlay/dialect/gguf/rope.h"
#include "overlay/dialect/gguf/stack.h"
#include "overlay/dialect/gguf/tokenizer_keys.h"
#include "overlay/model/layout/gguf_family.h"
#include "overlay/model/layout/ties.h"
#include "overlay/model/norm_convention.h"
#include "overlay/tensor/reshape.h"

namespace graftfs {
namespace {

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
