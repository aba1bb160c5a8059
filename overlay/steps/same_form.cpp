#include "overlay/steps/same_form.h"

#include <algorithm>

#include "base/text.h"
#include "overlay/dialect/dialect.h"
#include "overlay/dialect/mlx_rules.h"
#include "overlay/model/quant/code_rows.h"
#include "overlay/model/quant/decoded_weights.h"
#include "overlay/model/quant/encoder.h"
#include "overlay/model/quant/forms.h"
#include "overlay/model/quant/reshape_weights.h"
#include "overlay/recipe/selection.h"
#include "overlay/tensor/arithmetic.h"

namespace graftfs {
namespace {

Names decoded_names(const Checkpoint& model, const Node& arguments, StepContext& context) {
  const Node *patterns = arguments.find("tensors"), *skip = arguments.find("skip");
  Names names = patterns != nullptr ? select_tensors(model.tensors, *patterns, context)
                                    : names_in(model.tensors);
  if (skip != nullptr) names = skip_tensors(std::move(names), model.tensors, *skip, context);
  std::erase_if(names, [&](const std::string& name) {
    return !model.decoded.contains(name) || is_encoded(model.tensors.at(name));
  });
  return names;
}

// A `base` or an adapter may have taken the model out of the dialect that its stored forms are of.
void require_own_dialect(const Checkpoint& model, const Names& names) {
  const bool has_left_mlx =
      model.dialect != &mlx_dialect() && !MlxRules(ModelLayout(model)).all().empty();
  for (const std::string& name : names) {
    const Tensor& stored = model.decoded.at(name)->stored;
    if (!is_encoded(stored)) continue;
    const std::optional<SchemeFamily> family = scheme_family_of(stored);
    if ((family == SchemeFamily::Ggml && model.dialect->has_config()) ||
        (family == SchemeFamily::Mlx && has_left_mlx))
      fail(
          "{} was stored for {}, but the model now has transformers' form; name a scheme, such as "
          "{}",
          name, family == SchemeFamily::Mlx ? "MLX" : "llama.cpp",
          family == SchemeFamily::Mlx ? "mlx-q8" : "gguf-q8_0");
  }
}

// Returns the weight whose form each changed one is to take. Weights that a server fuses share
// their global scale, so they get a new one only if all of them have changed.
Tensors forms_of_changed(const Checkpoint& model, const Names& names) {
  struct FusedWeights {
    Names names;
    bool keeps_scale = false;
  };
  const ModelLayout layout(model);
  Tensors forms;
  for (const std::string& name : names)
    if (is_encoded(model.decoded.at(name)->stored) && find_stored_form(model, name) == nullptr)
      forms.emplace(name, model.decoded.at(name)->stored);
  std::map<std::string, FusedWeights> sets;
  for (const auto& [name, tensor] : model.tensors) {
    const auto known = model.decoded.find(name);
    const QuantFormat* format =
        format_of(known != model.decoded.end() ? known->second->stored : tensor);
    if (format == nullptr || format->encoding.global == GlobalScale::None) continue;
    FusedWeights& set = sets[layout.names().fused_matrix(name).value_or(name)];
    set.names.push_back(name);
    set.keeps_scale |= !forms.contains(name);
  }
  for (const auto& [fused, set] : sets) {
    if (set.keeps_scale) continue;
    std::vector<Tensor> values;
    for (const std::string& name : set.names)
      values.push_back(cast_tensor(model.tensors.at(name), Dtype::F32));
    const ReductionPtr magnitude = largest_magnitude_of(values);
    for (const std::string& name : set.names)
      forms.at(name) = with_global_scale_for(forms.at(name), magnitude);
  }
  return forms;
}

// With fewer than 8 bits, a typical adapter moves most values by less than half a step.
void report_rounding(const Tensors& forms, Diagnostics& diagnostics) {
  const bool is_coarse = std::ranges::any_of(forms, [](const auto& entry) {
    const Tensor& like = entry.second;
    const Tensor& codes =
        like.quantized() != nullptr ? like.quantized()->parts.front().tensor : like;
    return codes.data()->size() < element_count(like.shape());
  });
  if (is_coarse)
    diagnostics.report(
        code::kRoundedChange,
        "{} got fewer than 8 bits again, which can round a small change away, or add noise to it; "
        "`diff --values` says how much of it survives, and a scheme of 8 bits keeps more",
        count_of(forms.size(), "changed weight"));
  else if (!forms.empty())
    diagnostics.report(code::kStepNote,
                       "encoded {} again; `diff --values` says how much of the change survives",
                       count_of(forms.size(), "changed weight"));
}

}  // namespace

Checkpoint quantize_as_stored(Checkpoint model, const Node& arguments, StepContext& context) {
  for (const char* key : {"group_size", "pre"})
    if (const Node* given = arguments.find(key))
      given->refuse("`same` keeps each weight's own form, so it takes no `{}`", key);
  for (const char* key : {"imatrix", "types"})
    if (const Node* given = arguments.find(key))
      given->refuse(
          "`same` keeps each weight's own form, so it takes no `{}`; name a scheme in its place",
          key);
  const Names names = decoded_names(model, arguments, context);
  if (names.empty() && !context.optional)
    fail(step_key("optional", "true"),
         "`same` gives weights the form that they had before `dequantize`, and none was decoded; "
         "name a scheme, or mark the step `optional: true`");

  require_own_dialect(model, names);

  const Tensors forms = forms_of_changed(model, names);
  size_t kept = 0;
  for (const std::string& name : names) {
    const DecodedWeight known = *model.decoded.extract(name).mapped();
    const Tensor values = model.tensors.extract(name).mapped();
    Tensor weight = is_encoded(known.stored) ? known.stored : values;
    kept += is_encoded(weight) && !forms.contains(name) ? 1 : 0;
    if (const auto form = forms.find(name); form != forms.end()) {
      weight = with_context(name, [&] { return encode_like(values, form->second); });
      model.decoded.emplace(
          name, std::make_shared<DecodedWeight>(DecodedWeight{weight, known.decoded, {}, values}));
    }
    add_weights(model.tensors, {{name, weight}});
    restore_companions(model.tensors, name, known);
  }
  model.dialect->split_scales(model.tensors);
  // Some kernels take only the dtype of the scales.
  if (const std::string dtype = std::exchange(model.dtype_before_decoding, {});
      !dtype.empty() && model.files.contains(kConfigFile)) {
    declare_dtype(model, dtype, false);
    model.cast_dtype.reset();
  }

  if (kept > 0)
    context.report(code::kStepNote, "kept the stored bytes of {}", count_of(kept, "weight"));
  report_rounding(forms, context);
  return model;
}

}  // namespace graftfs
