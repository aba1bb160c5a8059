// MLX's dialect, and what mlx_lm.convert does beside quantizing.

#include <algorithm>

#include "overlay/dialect/from_mlx.h"
#include "overlay/dialect/mlx_rules.h"
#include "overlay/dialect/mlx_settings.h"
#include "overlay/dialect/transformers.h"
#include "overlay/model/layout/ties.h"
#include "overlay/model/lora/adapter_formats.h"
#include "overlay/model/quant/forms.h"
#include "overlay/recipe/keys.h"
#include "overlay/tensor/arithmetic.h"
#include "overlay/tensor/reshape.h"

namespace graftfs {
namespace {

bool is_short_convolution(std::string_view name, const Tensor& tensor) {
  return name.ends_with("conv1d.weight") && !tensor.is_absent() && tensor.shape().size() == 3;
}

// mlx_lm.convert would cast first. A hidden cast loses precision, so that is left to the recipe.
void note_declared_dtype(const ModelLayout& layout, Dtype weights, Diagnostics& diagnostics) {
  const Json& declared = layout.value(Setting::Dtype);
  const std::string_view actual = config_dtype_name(weights);
  if (declared.is_string() && declared.get<std::string>() != actual)
    diagnostics.report(code::kStepNote,
                       "the weights are {} and the config says {}; to quantize from the config's "
                       "dtype, as mlx_lm.convert does, `cast` first",
                       actual, declared.get<std::string>());
}

// Routers and a few other weights get 8 bits in every scheme.
void choose_precise_weights(MovedExperts& experts, const Tensors& tensors,
                            const ModelLayout& layout) {
  const uint64_t group_size = make_scheme(kPreciseScheme)->facts().group_size;
  std::erase_if(experts.chosen, [&](const std::string& name) {
    if (!layout.is(name, Mark::MlxEightBits) || tensors.at(name).shape().back() % group_size != 0)
      return false;
    experts.precise.push_back(name);
    return true;
  });
}

// In some families, mlx-lm takes stacked experts to mean that the whole model is converted.
void finish_conversion(Tensors& tensors, const ModelLayout& layout, Diagnostics& diagnostics) {
  const bool tied = Ties(tensors, layout).are_on();
  std::erase_if(tensors, [&](const auto& entry) {
    return layout.is(entry.first, Mark::Mtp) || (tied && layout.is_output_head(entry.first));
  });
  for (auto& entry : tensors) {
    Tensor& tensor = entry.second;
    with_context(entry.first, [&] {
      if (layout.is(entry.first, Mark::MlxShifted))
        tensor = add_to_tensor(tensor, 1);
      else if (is_short_convolution(entry.first, tensor) && tensor.shape()[2] != 1)
        tensor = permute(tensor, {0, 2, 1});
    });
  }
  diagnostics.report(
      code::kStepNote,
      "as mlx_lm.convert does, added 1 to the norms, turned the convolutions and left "
      "out any MTP head");
}

bool needs_transformers_form(std::optional<Loader> loader) {
  return loader && loader != Loader::MlxLm && loader != Loader::LlamaCpp;
}

bool has_quantized_weights(const Checkpoint& model) {
  return std::ranges::any_of(model.tensors, [](auto& entry) { return format_of(entry.second); });
}

Checkpoint for_transformers(Checkpoint model, Diagnostics& diagnostics) {
  narrow_mlx_to_text(model, diagnostics);
  return turned_back_from_mlx(std::move(model), diagnostics);
}

// With no loader named, decoded weights take the form that most loaders read, if there is a way.
void turn_back_unasked(Checkpoint& model, Diagnostics& diagnostics) try {
  Diagnostics found;
  Checkpoint result = for_transformers(model, found);
  if (result.tensors == model.tensors && result.try_read_json() == model.try_read_json()) return;
  model = std::move(result);
  diagnostics.add(found);
  if (const ModelLayout layout(model); MlxRules(layout).facts().contains("one_way"))
    diagnostics
        .report(code::kLoaderMisreads,
                "does not read this family in the usual form, which a decoded model gets; "
                "`--for mlx-lm` keeps MLX's")
        .concerning({Loader::MlxLm});
} catch (const OutOfDescriptors&) {
  throw;
} catch (const Error& error) {
  diagnostics.report(code::kLoaderMisreads, "would misread the view, since {}", error.what())
      .concerning({Loader::Transformers, Loader::Vllm, Loader::Sglang});
}

class MlxDialect final : public TransformersDialect {
  std::string_view shard_format() const override { return "mlx"; }

  // A model that still has MLX's codes is of no use to other loaders, as its check will say.
  void after_last_step(Checkpoint& model, Diagnostics& diagnostics) const override {
    if (model.is_converted || model.loader == Loader::MlxLm) spell_settings_for_mlx(model);
    if (has_quantized_weights(model)) return;
    if (needs_transformers_form(model.loader))
      model = for_transformers(std::move(model), diagnostics);
    else if (!model.loader && !model.decoded.empty())
      turn_back_unasked(model, diagnostics);
  }

  // A thin folder is checked for a loader that its steps did not see, so it is not turned back.
  void check(const Checkpoint& model, Diagnostics& diagnostics, unsigned threads) const override {
    if (needs_transformers_form(model.loader) && !has_quantized_weights(model) &&
        differs_by_mlx(model))
      diagnostics
          .report(code::kLoaderMisreads,
                  "would misread this model, which is in MLX's form; a view with `--for {}` turns "
                  "it back",
                  names_of(*model.loader).in_recipe)
          .concerning({*model.loader});
    TransformersDialect::check(model, diagnostics, threads);
  }

  Checkpoint to_transformers(Checkpoint model, Diagnostics& diagnostics) const override {
    return turned_back_from_mlx(std::move(model), diagnostics);
  }

  // PEFT's factors for experts and latent attention have a place only in transformers' form.
  void merge_adapter(Checkpoint& model, const Checkpoint& adapter, const AdapterMerge& merge,
                     Diagnostics& diagnostics) const override {
    try {
      Checkpoint merged = model;
      merge(merged, adapter);
      model = std::move(merged);
    } catch (const Error&) {
      if (has_quantized_weights(model) || !differs_by_mlx(model) ||
          &adapter_format_of(adapter) == &kMlxAdapter)
        throw;
      model = turned_back_from_mlx(std::move(model), diagnostics);
      merge(model, adapter);
    }
  }

  void convert(Checkpoint& model, const ModelLayout& layout, MovedExperts& experts,
               bool is_default_choice, Diagnostics& diagnostics) const override {
    model.dialect = this;
    model.is_converted = true;
    if (const Tensor& first = model.tensors.at(experts.chosen[0]); is_plain(first))
      note_declared_dtype(layout, first.dtype(), diagnostics);
    if (is_default_choice &&
        (model.loader == Loader::MlxLm || experts.stacked + experts.transposed > 0))
      choose_precise_weights(experts, model.tensors, layout);
    if (experts.stacked > 0 && layout.family().has(Mark::MlxShifted))
      finish_conversion(model.tensors, layout, diagnostics);
  }
};

}  // namespace

const Dialect& mlx_dialect() {
  static const MlxDialect dialect;
  return dialect;
}

}  // namespace graftfs
