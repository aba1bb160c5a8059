#include "overlay/model/quant/loader_limits.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "overlay/model/layout/model_layout.h"
#include "overlay/model/quant/config_update.h"

namespace graftfs {
namespace {

constexpr const char* kDecodingFlag = "dequantize";

template <Mark kMark>
bool has_mark(const Architecture& architecture, std::string_view name) {
  return architecture.is(name, kMark);
}

// Loaders drop the layers past the count, unless they use them to speculate.
bool is_expert_with(const Architecture& architecture, std::string_view name, const char* flag) {
  return is_routed_expert(name) && architecture.has(flag) && !architecture.is_mtp(name);
}

bool mlx_takes_apart(const Architecture& architecture, std::string_view name) {
  return architecture.is(name, Mark::LatentUp) && !architecture.has("mlx_keeps_latent");
}

bool runs_on_images(const Architecture& architecture, std::string_view name) {
  return architecture.is(name, Mark::SeesImages) ||
         (architecture.is(name, Mark::Tower) && contains_any(name, {"vis", "projector"}));
}

// transformers cannot decode on load where it also cuts or joins weights.
bool can_decode(const Architecture& architecture) {
  return architecture.fact("converted").is_null();
}

}  // namespace

bool LoaderLimit::concerns(const Architecture& architecture, std::string_view scheme,
                           uint64_t group_size) const {
  if (!unless_groups_divide.empty()) {
    const Json* size = find_setting(architecture.config(), unless_groups_divide);
    if (size == nullptr || group_size == 0 || count_in(*size) % group_size == 0) return false;
  }
  const std::optional<Loader> loader = architecture.loader();
  if (loader && std::ranges::count(loaders, *loader) == 0) return false;
  if (scheme.starts_with("mlx-") != (loaders.front() == Loader::MlxLm)) return false;
  return schemes.empty() || std::ranges::count(schemes, scheme) > 0;
}

bool LoaderLimit::is_hit(const Architecture& architecture, std::string_view name,
                         const Tensor& tensor) const {
  const QuantFormat* format = format_of(tensor);
  return format != nullptr && concerns(architecture, format->name, format->encoding.group_size) &&
         applies(architecture, name);
}

std::vector<WeightKind> kinds_of_weights(const Tensors& tensors, const Architecture& architecture) {
  std::vector<WeightKind> kinds;
  std::map<std::tuple<std::string, const QuantFormat*, Shape, bool>, size_t> places;
  for (const auto& entry : tensors) {
    const auto& [name, tensor] = entry;
    if (tensor.is_absent() || tensor.shape().size() < 2) continue;
    const auto [place, is_new] = places.try_emplace(
        {without_numbers(name), format_of(tensor), tensor.shape(), architecture.is_mtp(name)},
        kinds.size());
    if (is_new) kinds.push_back({&entry, 0});
    ++kinds[place->second].count;
  }
  return kinds;
}

std::span<const LoaderLimit> loader_limits() {
  using enum Loader;
  using enum LoaderLimit::Remedy;
  static const std::vector<std::string_view> packed{"w4a16", "w8a16", "nvfp4", "mxfp4"};
  static const std::vector<LoaderLimit> limits{
      {{Transformers, Vllm, Sglang},
       {},
       [](const Architecture& model, std::string_view name) {
         return is_expert_with(model, name, "experts_stay_plain");
       },
       Spare,
       "this family's experts load only as they are stored"},
      {{Transformers},
       {},
       [](const Architecture& model, std::string_view name) {
         return is_expert_with(model, name, "reads_only_stacks") &&
                !model.has("experts_stay_plain");
       },
       SpareIfAsked,
       "it reads this family's experts only as plain stacks, and leaves others random"},
      {{Transformers},
       {"nvfp4"},
       [](const Architecture& model, std::string_view name) {
         return is_expert_with(model, name, "stacks_experts");
       },
       None,
       "it ignores the global scales of experts, also in llm-compressor's output",
       "use w4a16 or fp8"},
      {{Transformers},
       {"fp8-block"},
       [](const Architecture& model, std::string_view name) {
         return is_expert_with(model, name, "stacks_experts");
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
       [](const Architecture& model, std::string_view) {
         return value_at(model.config(), "is_encoder_decoder") == true;
       },
       Decode,
       "`generate` runs the encoder before the weights are decoded"},
      {{Transformers},
       packed,
       [](const Architecture& model, std::string_view name) {
         return model.is(name, Mark::Converted) && model.fact("converts_into").is_null();
       },
       SpareIfFew,
       "it cuts or joins the weight as it loads, which fails for packed codes",
       "use fp8"},
      {{Transformers},
       packed,
       [](const Architecture& model, std::string_view name) {
         return model.is(name, Mark::Converted) && !model.fact("converts_into").is_null();
       },
       None,
       "it cuts or joins the weight as it loads, which works only for fp8",
       "use fp8"},
      {{Transformers},
       {},
       has_mark<Mark::LosesScales>,
       SpareIfFew,
       "it renames the weight, but not its scales"},
      {{Transformers},
       {},
       has_mark<Mark::Shared>,
       Decode,
       "it does not share the scales between the layers that share the weight"},
      {{Transformers},
       {},
       [](const Architecture& model, std::string_view) {
         return model.has("transformers_mixes_dtypes");
       },
       Decode,
       "it mixes dtypes in this family once any weight is quantized"},
      {{Transformers},
       {},
       [](const Architecture& model, std::string_view name) {
         return runs_on_images(model, name) && can_decode(model);
       },
       Decode,
       "`generate` encodes images before the weights are decoded"},
      {{Transformers},
       {},
       [](const Architecture& model, std::string_view name) {
         return runs_on_images(model, name) && !can_decode(model);
       },
       Spare,
       "`generate` encodes images before the weights are decoded"},
      {{Vllm, Sglang}, {}, has_mark<Mark::PlainInServers>, Spare, "the module is built plain"},
      {{Vllm, Sglang},
       {"fp8-block"},
       has_mark<Mark::Narrow>,
       Spare,
       "it has fewer rows than a block"},
      {{Sglang},
       {"nvfp4", "mxfp4"},
       has_mark<Mark::LatentUp>,
       SpareIfAsked,
       "it takes the weight apart, which fails for FP4"},
      {{Sglang},
       {"mxfp4"},
       [](const Architecture& model, std::string_view name) {
         return is_expert_with(model, name, "sglang_skips_mxfp4");
       },
       None,
       "it skips this family's MXFP4 experts, and leaves zeros",
       "use nvfp4 or w4a16"},
      {{MlxLm},
       {"mlx-mxfp4", "mlx-nvfp4", "mlx-mxfp8"},
       mlx_takes_apart,
       Spare,
       "it takes the weight apart, which needs an affine scheme"},
      {{MlxLm},
       {},
       mlx_takes_apart,
       Spare,
       "it takes the weight apart, and the groups do not divide a head",
       {},
       "qk_nope_head_dim"},
      {{MlxLm}, {}, has_mark<Mark::MlxPlain>, Spare, "it reads the weight only plain"},
  };
  return limits;
}

void update_decoding_flag(Json& config, const Tensors& tensors, const Architecture& architecture) {
  // It would decode every weight by the first group.
  if (value_at(config, "config_groups").size() > 1) {
    config.erase(kDecodingFlag);
    return;
  }
  for (const WeightKind& kind : kinds_of_weights(tensors, architecture))
    for (const LoaderLimit& limit : loader_limits())
      if (limit.remedy == LoaderLimit::Remedy::Decode &&
          limit.is_hit(architecture, kind.first->first, kind.first->second))
        config[kDecodingFlag] = true;
}

bool has_decoding_flag(const Json& config) { return value_at(config, kDecodingFlag) == true; }

std::string loaders_text(const std::vector<Loader>& loaders) {
  std::string text;
  for (size_t i = 0; i < loaders.size(); ++i)
    text.append(i == 0                   ? ""
                : i + 1 < loaders.size() ? ", "
                                         : " and ")
        .append(names_of(loaders[i]).in_message);
  return text;
}

}  // namespace graftfs
