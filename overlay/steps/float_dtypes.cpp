#include "overlay/steps/float_dtypes.h"

#include <algorithm>
#include <array>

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

Dtype target_dtype(const Node& arguments) {
  const Node* given = arguments.is_map() ? arguments.find("to") : &arguments;
  if (given == nullptr || given->is_null()) arguments.refuse("needs a dtype: bf16, f16 or f32");
  const std::string& text = given->text();
  for (const FloatDtypeNames& names : kFloatDtypeNames)
    if (text == names.in_recipe || text == names.in_config || text == dtype_name(names.dtype))
      return names.dtype;
  given->refuse("unknown dtype '{}'; use bf16, f16 or f32", text);
}

std::string_view config_dtype_name(Dtype dtype) {
  return std::ranges::find(kFloatDtypeNames, dtype, &FloatDtypeNames::dtype)->in_config;
}

}  // namespace graftfs
