#pragma once

// What the steps on BF16, F16 and F32 tensors share.

#include "overlay/steps/step.h"
#include "overlay/tensor/arithmetic.h"

namespace graftfs {

// The key `to`, and the dtype that it names in arguments that were bound to it.
RecipeKey dtype_key(std::string_view fallback);
Dtype target_dtype(const Node& arguments);

// The name of a dtype in a config, such as "bfloat16".
std::string_view config_dtype_name(Dtype dtype);
// The dtype with that name, or with its short one.
std::optional<Dtype> float_dtype_named(std::string_view name);
// Sets it wherever the config states one.
void declare_dtype(Checkpoint& model, Dtype dtype, bool even_if_absent);

// Counters, masks and index tables, of which a weighted sum means nothing.
bool holds_whole_numbers(Dtype dtype);

}  // namespace graftfs
