#include "overlay/steps/floats.h"

#include <algorithm>
#include <array>

#include "base/text.h"

namespace graftfs {
namespace {

struct FloatDtypeNames {
  Dtype dtype;
  std::string_view in_recipe, in_config;
};

constexpr std::array<FloatDtypeNames, 3> kFloatDtypeNames{{
    {Dtype::BF16, "bf16", "bfloat16"},
    {Dtype::F16, "f16", "float16"},
    {Dtype::F32, "f32", "float32"},
}};

}  // namespace

RecipeKey dtype_key(std::string_view fallback) {
  RecipeKey key{"to", Takes::Text, fallback, "the dtype", {}, "dtype"};
  for (const FloatDtypeNames& names : kFloatDtypeNames)
    key.choices.insert(key.choices.end(),
                       {names.in_recipe, names.in_config, dtype_name(names.dtype)});
  return key;
}

Dtype target_dtype(const Node& arguments) {
  const std::string text = lower_case(arguments.at("to").text());
  return std::ranges::find_if(kFloatDtypeNames,
                              [&](const FloatDtypeNames& names) {
                                return text == names.in_recipe || text == names.in_config;
                              })
      ->dtype;
}

std::string_view config_dtype_name(Dtype dtype) {
  return std::ranges::find(kFloatDtypeNames, dtype, &FloatDtypeNames::dtype)->in_config;
}

DataPtr float_data(const Tensor& tensor) {
  DataPtr data = tensor.data();
  if (!is_plain_float(tensor.dtype()))
    fail("arithmetic needs BF16, F16 or F32, not {}; leave it out of `tensors`",
         dtype_name(tensor.dtype()));
  return data;
}

}  // namespace graftfs
