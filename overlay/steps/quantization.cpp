// The steps that change how weights are stored.

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "overlay/dialect/repack.h"
#include "overlay/model/lora/own_adapters.h"
#include "overlay/model/quant/decoded_weights.h"
#include "overlay/model/quant/forms.h"
#include "overlay/model/quant/stored_weights.h"
#include "overlay/recipe/selection.h"
#include "overlay/steps/same_form.h"
#include "overlay/steps/values.h"

namespace graftfs {
namespace {

Checkpoint apply_dequantize(Checkpoint model, const Node& arguments, StepContext& context) {
  const Dtype dtype = target_dtype(arguments);
  refuse_unknown_quantization(model);

  const Node* patterns = arguments.find("tensors");
  const Names names = patterns != nullptr ? select_tensors(model.tensors, *patterns, context)
                                          : names_in(model.tensors);
  bool found = false;
  for (const std::string& name : names) {
    if (!model.tensors.contains(name)) continue;  // It was the scale of an earlier weight.
    model.dialect->join_scales(model.tensors, name);
    // `base` decodes too, to a dtype of its own choice.
    const Tensor* earlier = find_stored_form(model, name);
    const Tensor stored = earlier != nullptr ? *earlier : model.tensors.at(name);
    // An absent weight stays absent, and is an error unless a later step removes it.
    found |= stored.is_absent() || is_encoded(stored);
    if (is_encoded(stored)) decode_weight(model, name, stored, dtype);
  }
  const auto is_quantized = [&](const auto& entry) {
    return is_encoded(entry.second) || find_loose_scale(model.tensors, entry.first);
  };
  if (found && std::ranges::none_of(model.tensors, is_quantized))
    if (const size_t dropped = set_aside_leftover_scales(model))
      context.report(code::kStepNote,
                     "removed {} that only a quantized model uses, such as KV-cache scales",
                     count_of(dropped, "tensor"));
  if (!found && !context.optional)
    fail(step_key("optional", "true"),
         "no {} is quantized; leave the step out, or mark it `optional: true`",
         patterns != nullptr ? "tensor that matches" : "tensor");
  if (!found) return model;
  const Json declared = ModelLayout(model).value(Setting::Dtype);
  declare_if_whole(model, dtype, false);
  if (declared.is_string() && declared != ModelLayout(model).value(Setting::Dtype))
    model.dtype_before_decoding = declared;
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

void prepare_adapters(Checkpoint& model, SchemeFamily family, StepContext& context) {
  if (const bool is_mlx = family == SchemeFamily::Mlx; is_mlx || family == SchemeFamily::Ggml)
    outgrow_other_adapters(model, is_mlx ? "mlx-lm does not read it" : "GGUF has no place for it",
                           is_mlx, context);
}

Checkpoint apply_quantize(Checkpoint model, const Node& arguments, StepContext& context) {
  const std::string name = lower_case(arguments.at("scheme").text());
  if (name == kSameScheme) return quantize_as_stored(std::move(model), arguments, context);
  const SchemeEntry& scheme = find_scheme(name);
  refuse_to_quantize_adapter(model, scheme.name, context);
  prepare_adapters(model, scheme.family, context);
  if (!scheme.is_projector) point_to_repack(model, scheme, context);
  return dialect_of(scheme.family).quantize(std::move(model), scheme, arguments, context);
}

Checkpoint apply_repack(Checkpoint model, const Node& arguments, StepContext& context) {
  const std::string format = lower_case(arguments.at("to").text());
  const SchemeFamily family = format == "gguf"  ? SchemeFamily::Ggml
                              : format == "mlx" ? SchemeFamily::Mlx
                                                : SchemeFamily::CompressedTensors;
  prepare_adapters(model, family, context);
  return dialect_of(family).repack(std::move(model), arguments, context);
}

}  // namespace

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
      {{"scheme", Takes::Text, kRequired, "the scheme", quantize_choices(), "scheme", true,
        "help quantization"},
       {"group_size", Takes::Integer, kOptional,
        "the columns that share a scale, if not the scheme's default"},
       {"tensors", Takes::Patterns, kOptional, "the weights to quantize, if not the usual ones"},
       {"skip", Takes::Patterns, kOptional, "tensors to leave as they are"},
       {"imatrix", Takes::Source, kOptional, "an importance matrix, to weigh each column's error"},
       {"types", Takes::Any, kOptional,
        "for GGUF, a type for each pattern, or a GGUF whose types to copy"},
       {"pre", Takes::Text, kOptional,
        "for GGUF, llama.cpp's name for the pre-tokenizer, if graftfs cannot tell"}},
      apply_quantize};
}

Step repack_step() {
  return {
      "repack",
      "Moves quantized weights into another format, with their values",
      "mlx",
      Step::Form::KeysOrShort,
      {{"to",
        Takes::Text,
        kRequired,
        "the format",
        {"compressed-tensors", "mlx", "gguf"},
        "format",
        true},
       {"exact", Takes::Boolean, "true", "whether to refuse a scale or bias that would be rounded"},
       {"pre", Takes::Text, kOptional,
        "for GGUF, llama.cpp's name for the pre-tokenizer, if graftfs cannot tell"}},
      apply_repack};
}

}  // namespace graftfs
