#include "overlay/model/quant/loader_limits.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "overlay/model/layout/experts.h"
#include "overlay/model/quant/declaration.h"
#include "overlay/model/quant/format.h"
#include "overlay/source/file_names.h"

namespace graftfs {
namespace {

constexpr const char* kDecodingFlag = "dequantize";

template <Mark kMark>
bool has_mark(const ModelLayout& layout, std::string_view name) {
  return layout.is(name, kMark);
}

// Loaders drop the layers past the count, unless they use them to speculate.
bool is_expert_with(const ModelLayout& layout, std::string_view name, Trait trait) {
  return layout.has(trait) && is_routed_expert(name) && !layout.is_mtp(name);
}

bool mlx_takes_apart(const ModelLayout& layout, std::string_view name) {
  return layout.is(name, Mark::LatentUp) && !layout.has(Trait::MlxKeepsLatent);
}

bool runs_on_images(const ModelLayout& layout, std::string_view name) {
  return layout.is(name, Mark::SeesImages) ||
         (layout.is(name, Mark::Tower) && layout.part_of(name) != Part::Audio);
}

// transformers cannot decode on load where it also cuts or joins weights.
bool can_decode_on_load(const ModelLayout& layout) { return !layout.family().has(Mark::Converted); }

}  // namespace

bool LoaderLimit::concerns(const ModelLayout& layout, std::string_view scheme,
                           uint64_t group_size) const {
  if (unless_groups_divide &&
      (group_size == 0 || layout.count(*unless_groups_divide).value_or(0) % group_size == 0))
    return false;
  const std::optional<Loader> loader = layout.loader();
  if (loader && std::ranges::count(loaders, *loader) == 0) return false;
  if (scheme.starts_with("mlx-") != (loaders.front() == Loader::MlxLm)) return false;
  return schemes.empty() || std::ranges::count(schemes, scheme) > 0;
}

bool LoaderLimit::is_hit(const ModelLayout& layout, std::string_view name,
                         const Tensor& tensor) const {
  const QuantFormat* format = format_of(tensor);
  return format != nullptr && concerns(layout, format->name, format->encoding.group_size) &&
         applies(layout, name);
}

std::vector<WeightKind> kinds_of_weights(const Tensors& tensors, const ModelLayout& layout) {
  std::vector<WeightKind> kinds;
  std::map<std::tuple<std::string, const QuantFormat*, Shape, bool>, size_t, std::less<>> places;
  for (const auto& entry : tensors) {
    const auto& [name, tensor] = entry;
    if (tensor.is_absent() || tensor.shape().size() < 2) continue;
    const QuantFormat* format = format_of(tensor);
    const bool is_mtp = layout.is_mtp(name);
    const auto key = std::tie(layout.kind_of(name), format, tensor.shape(), is_mtp);
    auto place = places.find(key);
    if (place == places.end()) {
      place = places.emplace(key, kinds.size()).first;
      kinds.push_back({&entry, 0});
    }
    ++kinds[place->second].count;
  }
  return kinds;
}

std::span<const LoaderLimit> loader_limits() {
  using enum Loader;
  using enum LoaderLimit::Remedy;
  static const std::vector<std::string_view> packed{"w2a16", "w3a16", "w4a16", "w5a16", "w6a16", "w7a16", "w8a16", "nvfp4", "mxfp4"};
  static const std::vector<LoaderLimit> limits{
      {{Transformers, Vllm, Sglang},
       {},
       [](const ModelLayout& model, std::string_view name) {
         return is_expert_with(model, name, Trait::ExpertsStayPlain);
       },
       Skip,
       "this family's experts load only as they are stored"},
      {{Transformers},
       {},
       [](const ModelLayout& model, std::string_view name) {
         return is_expert_with(model, name, Trait::ReadsOnlyStacks) &&
                !model.has(Trait::ExpertsStayPlain);
       },
       SkipIfAsked,
       "it reads this family's experts only as plain stacks, and leaves others random"},
      {{Transformers},
       {"nvfp4"},
       [](const ModelLayout& model, std::string_view name) {
         return is_expert_with(model, name, Trait::StacksExperts);
       },
       None,
       "it ignores the global scales of experts, also in llm-compressor's output",
       "use w4a16 or fp8"},
      {{Transformers},
       {"fp8-block"},
       [](const ModelLayout& model, std::string_view name) {
         return is_expert_with(model, name, Trait::StacksExperts);
       },
       None,
       "it takes the scales of experts to be one for each row",
       "use fp8"},
      {{Transformers},
       packed,
       has_mark<Mark::ReadAtStart>,
       Decode,
       "it needs the plain weight to build the model"},
      {{Transformers},
       {},
       [](const ModelLayout& model, std::string_view) { return model.is_encoder_decoder(); },
       Decode,
       "`generate` runs the encoder before the weights are decoded"},
      {{Transformers},
       packed,
       [](const ModelLayout& model, std::string_view name) {
         return model.is(name, Mark::Converted) && model.family().converts_into.empty();
       },
       SkipIfFew,
       "it cuts or joins the weight as it loads, which fails for packed codes",
       "use fp8"},
      {{Transformers},
       packed,
       [](const ModelLayout& model, std::string_view name) {
         return model.is(name, Mark::Converted) && !model.family().converts_into.empty();
       },
       None,
       "it cuts or joins the weight as it loads, which works only for fp8",
       "use fp8"},
      {{Transformers},
       {},
       has_mark<Mark::LosesScales>,
       SkipIfFew,
       "it renames the weight, but not its scales"},
      {{Transformers},
       {},
       has_mark<Mark::Shared>,
       Decode,
       "it does not share the scales between the layers that share the weight"},
      {{Transformers},
       {},
       [](const ModelLayout& model, std::string_view) {
         return model.has(Trait::TransformersMixesDtypes);
       },
       Decode,
       "it mixes dtypes in this family once any weight is quantized"},
      {{Transformers},
       {},
       [](const ModelLayout& model, std::string_view name) {
         return runs_on_images(model, name) && can_decode_on_load(model);
       },
       Decode,
       "`generate` encodes images before the weights are decoded"},
      {{Transformers},
       {},
       [](const ModelLayout& model, std::string_view name) {
         return runs_on_images(model, name) && !can_decode_on_load(model);
       },
       Skip,
       "`generate` encodes images before the weights are decoded"},
      {{Vllm, Sglang}, {}, has_mark<Mark::PlainInServers>, Skip, "the module is built plain"},
      {{Vllm, Sglang},
       {"fp8-block"},
       has_mark<Mark::Narrow>,
       Skip,
       "it has fewer rows than a block"},
      {{Sglang},
       {"nvfp4", "mxfp4"},
       has_mark<Mark::LatentUp>,
       SkipIfAsked,
       "it takes the weight apart, which fails for FP4"},
      {{Sglang},
       {"mxfp4"},
       [](const ModelLayout& model, std::string_view name) {
         return is_expert_with(model, name, Trait::SglangSkipsMxfp4);
       },
       None,
       "it skips this family's MXFP4 experts, and leaves zeros",
       "use nvfp4 or w4a16"},
      {{MlxLm},
       {"mlx-mxfp4", "mlx-nvfp4", "mlx-mxfp8"},
       mlx_takes_apart,
       Skip,
       "it takes the weight apart, which needs an affine scheme"},
      {{MlxLm},
       {},
       mlx_takes_apart,
       Skip,
       "it takes the weight apart, and the groups do not divide a head",
       {},
       Setting::LatentHeadSize},
      {{MlxLm}, {}, has_mark<Mark::MlxPlain>, Skip, "it reads the weight only plain"},
  };
  return limits;
}

void update_decoding_flag(Json& config, const Tensors& tensors, const ModelLayout& layout) {
  // With several groups, transformers would decode every weight by the first.
  if (value_at(config, "config_groups").size() > 1) {
    config.erase(kDecodingFlag);
    return;
  }
  for (const WeightKind& kind : kinds_of_weights(tensors, layout))
    for (const LoaderLimit& limit : loader_limits())
      if (limit.remedy == LoaderLimit::Remedy::Decode &&
          limit.is_hit(layout, kind.first->first, kind.first->second))
        config[kDecodingFlag] = true;
}

bool is_for_sentence_transformers(const Checkpoint& model) {
  return model.files.contains(kSentenceModulesFile) &&
         model.loader.value_or(Loader::Transformers) == Loader::Transformers;
}

bool is_quantized_and_converted(const ModelLayout& layout, std::string_view name,
                                const Tensor& tensor) {
  return format_of(tensor) != nullptr && layout.is(name, Mark::Converted);
}

void follow_sentence_modules(Checkpoint& model) {
  if (!is_for_sentence_transformers(model) || model.try_read_json().empty()) return;
  const ModelLayout layout(model);
  Declaration declaration = read_declaration(model);
  if (declaration.method != QuantMethod::CompressedTensors ||
      value_at(declaration.config, "config_groups").size() > 1 ||
      std::ranges::any_of(model.tensors, [&](const auto& entry) {
        return is_quantized_and_converted(layout, entry.first, entry.second);
      }))
    return;
  declaration.config[kDecodingFlag] = true;
  write_declaration(model, declaration);
}

bool has_decoding_flag(const Json& config) { return value_at(config, kDecodingFlag) == true; }

}  // namespace graftfs
