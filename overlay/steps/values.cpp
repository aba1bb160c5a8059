// The steps that change the values of tensors, or how those are stored.

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "overlay/dialect/dialect.h"
#include "overlay/model/lora/own_adapters.h"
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

// Tells the config, and any that comes later, if all weights now have this dtype.
void declare_if_whole(Checkpoint& model, Dtype dtype, bool even_if_absent) {
  const bool whole = std::ranges::all_of(model.tensors, [&](const auto& entry) {
    const Tensor& tensor = entry.second;
    return is_plain(tensor) && (tensor.dtype() == dtype || !is_castable(tensor.dtype()));
  });
  if (!whole) return;
  model.cast_dtype = dtype;
  if (model.files.contains(kConfigFile))
    declare_dtype(model, config_dtype_name(dtype), even_if_absent);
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

Checkpoint apply_dequantize(Checkpoint model, const Node& arguments, StepContext& context) {
  const Dtype dtype = target_dtype(arguments);
  refuse_unknown_quantization(model);

  const Node* patterns = arguments.find("tensors");
  std::vector<std::string> names;
  if (patterns != nullptr)
    names = select_tensors(model.tensors, *patterns, context);
  else
    for (const auto& entry : model.tensors) names.push_back(entry.first);

  bool found = false;
  for (const std::string& name : names) {
    if (!model.tensors.contains(name)) continue;  // It was the scale of an earlier weight.
    join_loose_scale(model.tensors, name);
    Tensor& tensor = model.tensors.at(name);
    // An absent weight stays absent, and is an error unless a later step removes it.
    found |= tensor.is_absent();
    if (format_of(tensor) == nullptr) continue;
    tensor = with_context(name, [&] { return decode(tensor, dtype); });
    found = true;
  }
  const auto is_quantized = [&](const auto& entry) {
    return format_of(entry.second) != nullptr || find_loose_scale(model.tensors, entry.first);
  };
  if (found && std::ranges::none_of(model.tensors, is_quantized))
    if (const size_t dropped = drop_leftover_scales(model.tensors))
      context.report(code::kStepNote,
                     "removed {} that only a quantized model uses, such as KV-cache scales",
                     count_of(dropped, "tensor"));
  if (!found && !context.optional)
    fail(step_key("optional", "true"),
         "no {} is quantized; leave the step out, or mark it `optional: true`",
         patterns != nullptr ? "tensor that matches" : "tensor");
  if (found) declare_if_whole(model, dtype, false);
  return model;
}

// The refusal is thrown at once, since a conversion would fail on an adapter for a lesser reason.
void refuse_to_quantize_adapter(const Checkpoint& model, std::string_view scheme,
                                StepContext& context) {
  if (!holds_only_an_adapter(model)) return;
  context.report(code::kAdapterFactors,
                 "this is an adapter, and no loader reads its factors once they are quantized; "
                 "merge it first, as in `BASE --lora {} --quantize {}`",
                 model.stored ? model.stored->label : "ADAPTER", scheme);
  if (auto refusal = Policy{.allowed = model.allowed}.apply(context)) throw Error(*refusal);
}

Checkpoint apply_quantize(Checkpoint model, const Node& arguments, StepContext& context) {
  const SchemeEntry& scheme = find_scheme(lower_case(arguments.at("scheme").text()));
  refuse_to_quantize_adapter(model, scheme.name, context);
  if (const bool is_mlx = scheme.family == SchemeFamily::Mlx;
      is_mlx || scheme.family == SchemeFamily::Ggml)
    outgrow_other_adapters(model, is_mlx ? "mlx-lm does not read it" : "GGUF has no place for it",
                           is_mlx, context);
  return dialect_of(scheme.family).quantize(std::move(model), scheme, arguments, context);
}

}  // namespace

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

Step dequantize_step() {
  return {"dequantize",
          "Decodes quantized weights",
          "bf16",
          Step::Form::KeysOrShort,
          {dtype_key("bf16"),
           {"tensors", Takes::Patterns, kOptional, "the weights to decode, if not all"}},
          apply_dequantize};
}

Step quantize_step() {
  return {
      "quantize",
      "Quantizes weights, and updates the config",
      "fp8",
      Step::Form::KeysOrShort,
      {{"scheme", Takes::Text, kRequired, "the scheme", scheme_names(), "scheme", true},
       {"group_size", Takes::Integer, kOptional,
        "the columns that share a scale, if not the scheme's default"},
       {"tensors", Takes::Patterns, kOptional, "the weights to quantize, if not the usual ones"},
       {"skip", Takes::Patterns, kOptional, "tensors to leave as they are"},
       {"pre", Takes::Text, kOptional,
        "for GGUF, llama.cpp's name for the pre-tokenizer, if graftfs cannot tell"}},
      apply_quantize};
}

}  // namespace graftfs
