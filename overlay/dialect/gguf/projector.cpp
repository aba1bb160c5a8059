#include "overlay/dialect/gguf/projector.h"

#include <fmt/format.h>

#include <algorithm>

#include "codec/gguf.h"
#include "overlay/dialect/gguf/conversion.h"
#include "overlay/dialect/gguf/mix.h"
#include "overlay/dialect/gguf/projector_table.h"
#include "overlay/dialect/rotations.h"
#include "overlay/model/layout/checks.h"
#include "overlay/model/lora/own_adapters.h"
#include "overlay/model/quant/decoded_weights.h"
#include "overlay/model/quant/forms.h"
#include "overlay/model/quant/stored_weights.h"
#include "overlay/tensor/arithmetic.h"
#include "overlay/tensor/reshape.h"

namespace graftfs {
namespace {

constexpr std::string_view kProcessorFile = "processor_config.json",
                           kImageProcessorFile = "preprocessor_config.json";

std::string known_towers() {
  Names known;
  for (const auto& entry : projector_families()) known.push_back(entry.first);
  return fmt::format("{}", fmt::join(known, ", "));
}

// transformers reads the second file only if the first says nothing of images.
Json image_processor_of(const Checkpoint& model) {
  if (Json nested = value_at(model.read_json(kProcessorFile), "image_processor");
      nested.is_object())
    return nested;
  if (!model.files.contains(kImageProcessorFile))
    fail(
        "a projector needs the image processor's settings, from {} or {}; take them from the "
        "base model with `files: {{from: BASE, keep: [\"*processor_config.json\"]}}`",
        kImageProcessorFile, kProcessorFile);
  return model.read_json(kImageProcessorFile);
}

ModelSettings tower_settings(const Checkpoint& model, const Json& family) {
  Json all = model.read_json(), given = Json::object();
  all["processor"] = image_processor_of(model);
  Names paths = family.value("aliases", Names());
  for (const char* section : {"defaults", "assumes"})
    for (const auto& entry : family.at(section).items()) paths.push_back(entry.key());
  for (const std::string& path : paths)
    if (const Json& value = value_at(all, path); !value.is_null()) given[path] = value;
  return {given, family};
}

// llama.cpp always divides a pixel by 255 and then normalizes it, so these two keys also take in
// any other factor, or that the processor leaves a step out.
void write_normalization(const ModelSettings& settings, GgufModel& gguf) {
  const auto is_on = [&](const char* name) { return settings.find(name) != false; };
  const double factor =
      255 * (is_on("processor.do_rescale") ? settings.number("processor.rescale_factor") : 1);
  for (const auto& [name, neutral] : {std::pair{"image_mean", 0}, {"image_std", 1}}) {
    Json values = is_on("processor.do_normalize") ? settings.find(fmt::format("processor.{}", name))
                                                  : Json(neutral);
    if (values.is_number()) values = Json::array({values, values, values});
    const auto is_usable = [is_divisor = neutral != 0](const Json& value) {
      return value.is_number() && (!is_divisor || value != 0);
    };
    if (!values.is_array() || values.size() != 3 || !std::ranges::all_of(values, is_usable))
      fail("the image processor's {} must be one number or three{}", name,
           neutral != 0 ? ", and not zero" : "");
    for (Json& value : values) value = value.get<double>() / factor;
    gguf.keys.emplace(gguf.own_key(fmt::format("vision.{}", name)),
                      GgufValue(GgufType::F32, values));
  }
}

// Returns the tensors of the towers under their stored names, by what follows the tower's prefix.
ByName<NamedTensor> find_tower(const Tensors& tensors, const ModelLayout& layout,
                               const Json& family) {
  ByName<NamedTensor> tower;
  const Names prefixes = family.at("towers");
  const std::string unused = text_at(family, "unused");
  for (const auto& [name, tensor] : tensors) {
    std::string_view rest = name;
    while (rest.starts_with("model.") || rest.starts_with("language_model."))
      rest.remove_prefix(rest.find('.') + 1);
    const auto prefix =
        std::ranges::find_if(prefixes, [&](const auto& each) { return rest.starts_with(each); });
    if (prefix != prefixes.end())
      rest.remove_prefix(prefix->size());
    else if (!layout.is(name, Mark::Tower))
      continue;
    if (layout.is(name, Mark::Buffer) || (!unused.empty() && rest.starts_with(unused))) continue;
    if (const auto [other, is_new] = tower.emplace(rest, NamedTensor{name, tensor}); !is_new)
      fail("{:.200} is there a second time, as {:.200}; `strip` one", other->second.name, name);
  }
  return tower;
}

class TowerConverter {
 public:
  TowerConverter(const Checkpoint& source, const Json& family, Diagnostics& diagnostics)
      : source_(source),
        family_(family),
        diagnostics_(diagnostics),
        settings_(tower_settings(source, family)),
        gguf_(result_.header.emplace<GgufModel>()) {}

  Checkpoint run(ByName<NamedTensor> tower) && {
    check_assumptions(family_, settings_, diagnostics_);
    write_keys();
    const std::vector<uint64_t> deepstack = write_deepstack();
    add_tensors(std::move(tower),
                tower_tensors(family_, gguf_.count(kProjectorBlocksKey), deepstack));
    widen_square_layers();
    return std::move(result_);
  }

 private:
  void write_keys() {
    gguf_.keys.emplace(kGgufArchitectureKey, GgufValue(GgufType::String, "clip"));
    gguf_.keys.emplace("general.type", GgufValue(GgufType::String, "mmproj"));
    if (!source_.name.empty())
      gguf_.keys.emplace("general.name", GgufValue(GgufType::String, source_.name));
    gguf_.keys.emplace(gguf_.own_key(kProjectorTypeKey),
                       GgufValue(GgufType::String, family_.at("architecture")));
    const GgufValue yes(GgufType::Bool, true);
    gguf_.keys.emplace(gguf_.own_key("has_vision_encoder"), yes);
    // Without either key, llama.cpp takes quick_gelu.
    if (const Json& kind = settings_.find("vision_config.hidden_act"); kind != "quick_gelu")
      gguf_.keys.emplace(gguf_.own_key(kind == "silu" || kind == "swish" ? "use_silu" : "use_gelu"),
                         yes);
    for (const Json& expression : family_.at("u32")) settings_.count(expression.get<std::string>());
    write_listed_keys(family_, settings_, gguf_);
    if (gguf_.count("vision.embedding_length") % gguf_.count("vision.attention.head_count") != 0)
      fail("config.json: the tower's hidden_size is no multiple of its number of heads");
    write_normalization(settings_, gguf_);
    for (const std::string_view name : {kConfigFile, kProcessorFile, kImageProcessorFile})
      if (const auto file = source_.files.find(name); file != source_.files.end())
        gguf_.mode &= file->second.open(file->first)->traits().mode;
  }

  std::vector<uint64_t> write_deepstack() {
    if (!family_.contains("deepstack")) return {};
    constexpr std::string_view kSetting = "vision_config.deepstack_visual_indexes";
    std::vector<bool> is_read(std::min(gguf_.count(kProjectorBlocksKey), kMaxGgufLayers));
    std::vector<uint64_t> blocks;
    for (const Json& block : settings_.find(kSetting)) {
      if (!block.is_number_integer() || block < 0 || block >= is_read.size() ||
          is_read[block.get<size_t>()])
        fail("config.json: {} must list different blocks of the tower's {}", kSetting,
             is_read.size());
      is_read[blocks.emplace_back(block.get<uint64_t>())] = true;
    }
    gguf_.keys.emplace(gguf_.own_key(kDeepstackKey), GgufValue(GgufType::Bool, is_read));
    return blocks;
  }

  void add_tensors(ByName<NamedTensor> tower, const std::vector<TowerTensor>& wanted) {
    Checkpoint taken{.deferred = source_.deferred};
    Names missing;
    for (const TowerTensor& each : wanted) {
      const auto found = tower.extract(each.name);
      if (found.empty()) {
        missing.push_back(each.name);
        continue;
      }
      const NamedTensor& stored = found.mapped();
      with_context(stored.name, [&] { add(stored.tensor, each.targets); });
      taken.tensors.emplace(stored.name, stored.tensor);
    }
    if (!tower.empty())
      fail(
          "llama.cpp's {} projector has no place for {:.200}, given this config.json; correct the "
          "config, or `strip` or `rename` the tensor",
          text_at(family_, "architecture"), tower.begin()->second.name);
    if (!missing.empty())
      fail("the vision tower lacks {}, which config.json implies; `graft` them from a whole model",
           some_names(missing));
    report_deferred(taken, diagnostics_);
    for (const std::string& name : find_rotations(source_, diagnostics_).tensors)
      if (taken.tensors.contains(name))
        fail("{} gives {} a Hadamard rotation, which no projector undoes", kRotationsFile, name);
  }

  void add(const Tensor& stored, const std::vector<NameMap::GgufName>& targets) {
    const Tensor values = is_encoded(stored)
                              ? decode(stored, Dtype::F32)
                              : Tensor(stored.dtype(), stored.shape(), float_data(stored));
    for (const NameMap::GgufName& target : targets) {
      Tensor tensor = values;
      for (const std::string_view word : target.transforms)
        tensor = transformed(word, tensor, {settings_, gguf_});
      add_tensor(result_.tensors, target.name, std::move(tensor));
    }
  }

  // llama.cpp would take square layers for an older converter's, and swap them. A few neurons that
  // are all zero prevent that, and change no answer.
  void widen_square_layers() {
    constexpr uint64_t kMore = 32;  // A block of Q8_0.
    const uint64_t width = gguf_.count("vision.embedding_length");
    if (!family_.contains("swaps_ffn") || gguf_.count("vision.feed_forward_length") != width)
      return;
    gguf_.set_count("vision.feed_forward_length", width + kMore);
    for (auto& [name, tensor] : result_.tensors) {
      const size_t axis = name.ends_with(".ffn_down.weight") ? 1 : 0;
      Shape more = tensor.shape();
      if ((axis == 0 && projector_module(name) != "ffn_up") || axis >= more.size()) continue;
      more[axis] = kMore;
      tensor = concatenate({tensor, zeros(tensor.dtype(), more)}, axis);
    }
  }

  const Checkpoint& source_;
  const Json& family_;
  Diagnostics& diagnostics_;
  ModelSettings settings_;
  Checkpoint result_{.dialect = &llama_cpp_dialect()};
  GgufModel& gguf_;
};

Checkpoint tower_of_model(Checkpoint model, Diagnostics& diagnostics) {
  refuse_unknown_quantization(model);
  drop_leftover_scales(model.tensors);
  const ModelLayout layout(model);
  if (model.read_json().empty() || layout.model_type().empty())
    fail("a projector needs a config.json with a model_type");
  if (std::ranges::none_of(model.tensors,
                           [&](const auto& entry) { return layout.is(entry.first, Mark::Tower); }))
    fail("the model has no vision tower; if it was made of one that has, convert that one");
  const auto family = projector_families().find(layout.model_type());
  if (family == projector_families().end())
    fail("graftfs cannot make a projector of the model_type '{:.100}'; it knows {}",
         layout.model_type(), known_towers());
  check_own_adapters(model, diagnostics);
  Checkpoint result = TowerConverter(model, family->second, diagnostics)
                          .run(find_tower(model.tensors, layout, family->second));
  result.name = std::move(model.name);
  result.loader = model.loader;
  result.allowed = std::move(model.allowed);
  return result;
}

Dtype type_in_projector(std::string_view name, const Shape& shape, const Json& family,
                        Dtype wanted) {
  if (shape.size() < 2) return Dtype::F32;
  const Json& types = family.at("types");
  const auto allowed = types.find(projector_module(name));
  if (allowed == types.end() || std::ranges::count(*allowed, Json(dtype_name(wanted))) > 0)
    return wanted;
  return parse_dtype(allowed->front().get<std::string>()).value_or(Dtype::F32);
}

void apply_types(Checkpoint& model, const Json& family, const SchemeEntry& scheme,
                 Diagnostics& diagnostics) {
  undo_decoding(model);
  model.decoded.clear();
  TypesByName chosen;
  for (const auto& [name, tensor] : model.tensors)
    chosen.emplace(name, type_in_projector(name, tensor.shape(), family, scheme.main_dtype));
  fit_types_to_rows(model.tensors, chosen, diagnostics);
  for (auto& entry : model.tensors)
    entry.second = with_context(entry.first,
                                [&] { return in_ggml_type(entry.second, chosen.at(entry.first)); });
  set_file_type(gguf_of(model), scheme.file_type);
}

}  // namespace

Checkpoint converted_to_projector(Checkpoint model, const SchemeEntry& scheme,
                                  Diagnostics& diagnostics) {
  if (const Dialect* own = model.dialect; own != &llama_cpp_dialect())
    model = tower_of_model(own->to_transformers(std::move(model), diagnostics), diagnostics);
  if (!gguf_of(model).is_projector())
    fail(
        "a model in GGUF has no vision tower; start from its mmproj file, or from the model that "
        "it was made of");
  const Json* family = projector_family(gguf_of(model));
  if (family == nullptr)
    fail("graftfs knows which tensors may be quantized only in the projectors of {}",
         known_towers());
  Diagnostics faults;
  check_tower(model, *family, faults);
  if (!faults.all.empty()) fail("{}", faults.all.front().text);
  apply_types(model, *family, scheme, diagnostics);
  return model;
}

void check_projector(const Checkpoint& model, Diagnostics& diagnostics) {
  if (const Json* family = projector_family(gguf_of(model)))
    check_tower(model, *family, diagnostics);
}

}  // namespace graftfs
