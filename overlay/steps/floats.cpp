#include "overlay/steps/floats.h"

#include <algorithm>
#include <array>

#include "base/text.h"

namespace graftfs {
namespace {

struct FloatDtypeNames {
  Dtype dtype;
  std::string_view in_recipe, in_config, also;
};

constexpr std::array<FloatDtypeNames, 3> kFloatDtypeNames{{
    {Dtype::BF16, "bf16", "bfloat16", "bf16"},
    {Dtype::F16, "f16", "float16", "fp16"},
    {Dtype::F32, "f32", "float32", "fp32"},
}};

// A model of several parts has a dtype in the config of each.
void set_config_dtype(Json& config, Dtype dtype) {
  if (!config.is_object()) return;
  for (auto& [key, value] : config.get_ref<Json::object_t&>()) {
    if ((key == "torch_dtype" || key == "dtype") && value.is_string())
      value = config_dtype_name(dtype);
    else if (key.ends_with("_config") && key != "quantization_config")
      set_config_dtype(value, dtype);
  }
}

}  // namespace

RecipeKey dtype_key(std::string_view fallback) {
  RecipeKey key{"to", Takes::Text, fallback, "the dtype", {}, "dtype", true};
  for (const FloatDtypeNames& names : kFloatDtypeNames)
    for (const std::string_view name : {names.in_recipe, names.also, names.in_config})
      if (std::ranges::count(key.choices, name) == 0) key.choices.push_back(name);
  return key;
}

std::optional<Dtype> float_dtype_named(std::string_view name) {
  const std::string text = lower_case(name);
  for (const FloatDtypeNames& names : kFloatDtypeNames)
    if (is_one_of(text, {names.in_recipe, names.in_config, names.also})) return names.dtype;
  return std::nullopt;
}

Dtype target_dtype(const Node& arguments) { return *float_dtype_named(arguments.at("to").text()); }

std::string_view config_dtype_name(Dtype dtype) {
  return std::ranges::find(kFloatDtypeNames, dtype, &FloatDtypeNames::dtype)->in_config;
}

void declare_dtype(Checkpoint& model, Dtype dtype, bool even_if_absent) {
  Json config = model.read_json();
  set_config_dtype(config, dtype);
  if (even_if_absent && config.contains("model_type") && find_setting(config, "dtype") == nullptr &&
      find_setting(config, "torch_dtype") == nullptr)
    config["torch_dtype"] = config_dtype_name(dtype);
  model.write_json(config);
}

bool holds_whole_numbers(Dtype dtype) {
  const char kind = dtype_name(dtype).front();
  return dtype == Dtype::BOOL || kind == 'I' || kind == 'U';
}

}  // namespace graftfs
