#include "overlay/model/quant/scheme_declaration.h"

#include <algorithm>
#include <array>

#include "base/error.h"

namespace graftfs {
namespace {

constexpr uint64_t kDeclaredBlockSide = 128;

struct CompressedPreset {
  std::string_view scheme, group, format, type, strategy;
  std::string_view scale_dtype;     // Empty if it is the weight's.
  std::string_view input_strategy;  // Empty if activations are not quantized.
};

constexpr std::array<CompressedPreset, 6> kCompressedPresets{{
    {"fp8", "FP8_DYNAMIC", "float-quantized", "float", "channel", "", "token"},
    {"fp8-block", "FP8_BLOCK", "float-quantized", "float", "block", "", "group"},
    {"w8a16", "W8A16", "pack-quantized", "int", "group", "", ""},
    {"w4a16", "W4A16", "pack-quantized", "int", "group", "", ""},
    {"nvfp4", "NVFP4A16", "nvfp4-pack-quantized", "float", "tensor_group", "torch.float8_e4m3fn",
     ""},
    {"mxfp4", "MXFP4A16", "mxfp4-pack-quantized", "float", "group", "torch.uint8", ""},
}};

Json quantization_arguments(unsigned bits, std::string_view type, std::string_view strategy,
                            uint64_t group_size) {
  return {{"actorder", nullptr},
          {"block_structure",
           strategy == "block" ? Json{kDeclaredBlockSide, kDeclaredBlockSide} : Json()},
          {"dynamic", false},
          {"group_size", strategy.ends_with("group") ? Json(group_size) : Json()},
          {"num_bits", bits},
          {"observer", "memoryless_minmax"},
          {"observer_kwargs", Json::object()},
          {"scale_dtype", nullptr},
          {"strategy", strategy},
          {"symmetric", true},
          {"type", type},
          {"zp_dtype", nullptr}};
}

Json compressed_tensors_config(const Scheme::Facts& scheme) {
  const auto* preset =
      std::ranges::find(kCompressedPresets, scheme.name, &CompressedPreset::scheme);
  if (preset == kCompressedPresets.end()) fail("{} has no compressed-tensors preset", scheme.name);
  Json weights =
      quantization_arguments(scheme.bits, preset->type, preset->strategy, scheme.group_size);
  if (!preset->scale_dtype.empty()) weights["scale_dtype"] = preset->scale_dtype;
  Json inputs;
  if (!preset->input_strategy.empty()) {
    inputs = quantization_arguments(8, "float", preset->input_strategy, kDeclaredBlockSide);
    inputs["dynamic"] = true;
    inputs["observer"] = nullptr;
  }
  Json groups = Json::object();
  groups[std::string(preset->group)] = {{"format", preset->format},
                                        {"input_activations", inputs},
                                        {"output_activations", nullptr},
                                        {"targets", Json::array({"Linear"})},
                                        {"weights", weights}};
  return {{"config_groups", groups},
          {"format", preset->format},
          {"global_compression_ratio", nullptr},
          {"ignore", Json::array()},
          {"kv_cache_scheme", nullptr},
          {"quant_method", "compressed-tensors"},
          {"quantization_status", "compressed"},
          {"transform_config", Json::object()},
          {"version", "0.18.0"}};
}

}  // namespace

Declaration scheme_declaration(const Scheme::Facts& scheme) {
  if (scheme.family == SchemeFamily::CompressedTensors)
    return {QuantMethod::CompressedTensors, "compressed-tensors", compressed_tensors_config(scheme),
            nullptr};
  const std::string kind = scheme.name.substr(scheme.name.find('-') + 1);
  Json config{{"group_size", scheme.group_size},
              {"bits", scheme.bits},
              {"mode", kind.starts_with('q') ? "affine" : kind}};
  return {QuantMethod::Mlx, "mlx", std::move(config), nullptr};
}

}  // namespace graftfs
