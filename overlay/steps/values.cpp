// The steps that change the values of tensors, or their dtype.

#include "overlay/steps/values.h"

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "overlay/model/quant/forms.h"
#include "overlay/model/quant/stored_weights.h"
#include "overlay/recipe/selection.h"
#include "overlay/steps/step.h"
#include "overlay/tensor/arithmetic.h"

namespace graftfs {
namespace {

Checkpoint apply_constant(Tensor (*operation)(const Tensor&, float), Checkpoint model,
                          const Node& arguments, StepContext& context) {
  const Node& number = arguments.at("value");
  const float value = to_f32(number.number(), number);
  for (const std::string& name : select_tensors(model.tensors, arguments.at("tensors"), context)) {
    Tensor& tensor = model.tensors.at(name);
    tensor = with_context(name, [&] { return operation(tensor, value); });
  }
  return model;
}

Checkpoint apply_zero(Checkpoint model, const Node& arguments, StepContext& context) {
  for (const auto& name : select_tensors(model.tensors, arguments.at("tensors"), context)) {
    Tensor& tensor = model.tensors.at(name);
    tensor = with_context(name, [&] {
      const uint64_t size = tensor.data()->size();
      if (tensor.dtype() == Dtype::F8_E8M0) fail("F8_E8M0 has no zero; leave it out of the step");
      return Tensor(tensor.dtype(), tensor.shape(), zero_data(size));
    });
  }
  return model;
}

// E8M0 is left out: it only ever holds scales.
bool is_castable(Dtype dtype) {
  return is_plain_float(dtype) || dtype == Dtype::F64 || dtype == Dtype::F8_E4M3 ||
         dtype == Dtype::F8_E5M2 || dtype == Dtype::F8_E4M3FNUZ || dtype == Dtype::F8_E5M2FNUZ;
}

std::vector<std::string> tensors_to_cast(const Tensors& tensors, const Node& arguments,
                                         StepContext& context) {
  std::vector<std::string> names;
  if (const Node* patterns = arguments.find("tensors"))
    names = select_tensors(tensors, *patterns, context);
  else
    for (const auto& entry : tensors) names.push_back(entry.first);
  const Node* skip = arguments.find("skip");
  if (skip != nullptr) return skip_tensors(std::move(names), tensors, *skip, context);
  return names;
}

Checkpoint apply_cast(Checkpoint model, const Node& arguments, StepContext& context) {
  const Dtype dtype = target_dtype(arguments);
  refuse_unknown_quantization(model);

  bool found = false, has_integers = false;
  for (const std::string& name : tensors_to_cast(model.tensors, arguments, context)) {
    Tensor& tensor = model.tensors.at(name);
    if (is_plain(tensor) && !is_castable(tensor.dtype())) {
      context.leave_alone(name, "not floating point");
      has_integers = true;
      continue;
    }
    if (const auto scale = find_loose_scale(model.tensors, name))
      fail("{} is scaled by {}, which a cast would ignore; use `dequantize`", name, *scale);
    tensor = with_context(name, [&] { return cast_tensor(tensor, dtype); });
    found = true;
  }
  if (!found && !context.optional)
    fail(step_key("optional", "true"),
         "none of the tensors is floating point; leave the step out, or mark it `optional: true`");

  // Without a declared dtype, transformers takes the first shard's, which may hold only integers.
  declare_if_whole(model, dtype, has_integers);
  return model;
}

}  // namespace

void declare_if_whole(Checkpoint& model, Dtype dtype, bool even_if_absent) {
  const bool whole = std::ranges::all_of(model.tensors, [&](const auto& entry) {
    const Tensor& tensor = entry.second;
    return is_plain(tensor) && (tensor.dtype() == dtype || !is_castable(tensor.dtype()));
  });
  if (!whole) return;
  model.cast_dtype = dtype;
  model.dtype_before_decoding.clear();
  if (model.files.contains(kConfigFile))
    declare_dtype(model, config_dtype_name(dtype), even_if_absent);
}

Step add_step() {
  return {"add",
          "Adds a constant to tensors",
          R"({tensors: "*.input_layernorm.weight", value: 1})",
          Step::Form::Keys,
          {{"tensors", Takes::Patterns, kRequired, "the tensors to change"},
           {"value", Takes::Number, kRequired, "the number to add"}},
          [](Checkpoint model, const Node& arguments, StepContext& context) {
            return apply_constant(add_to_tensor, std::move(model), arguments, context);
          }};
}

Step scale_step() {
  return {"scale",
          "Multiplies tensors by a constant",
          R"({tensors: "*.down_proj.weight", value: 0.5})",
          Step::Form::Keys,
          {{"tensors", Takes::Patterns, kRequired, "the tensors to change"},
           {"value", Takes::Number, kRequired, "the factor"}},
          [](Checkpoint model, const Node& arguments, StepContext& context) {
            return apply_constant(scale_tensor, std::move(model), arguments, context);
          }};
}

Step zero_step() {
  return {"zero",
          "Sets every value of tensors to zero",
          R"("*.lora_B.weight")",
          Step::Form::KeysOrShort,
          {{"tensors", Takes::Patterns, kRequired, "the tensors to change"}},
          apply_zero};
}

Step cast_step() {
  return {"cast",
          "Converts floating-point tensors to another dtype",
          "f16",
          Step::Form::KeysOrShort,
          {dtype_key(kRequired),
           {"tensors", Takes::Patterns, kOptional, "the tensors to convert, if not all"},
           {"skip", Takes::Patterns, kOptional, "tensors to leave as they are"}},
          apply_cast};
}

}  // namespace graftfs
