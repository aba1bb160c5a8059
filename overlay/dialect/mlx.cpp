// MLX's dialect, and what mlx_lm.convert does beside quantizing.

#include <algorithm>

#include "overlay/dialect/transformers.h"
#include "overlay/model/layout/ties.h"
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

// Routers and a few other weights get 8 bits in every scheme. This takes them out of `names`.
void encode_precise_weights(Names& names, Tensors& tensors, const ModelLayout& layout) {
  const auto scheme = make_scheme("mlx-q8");
  Names precise;
  std::erase_if(names, [&](const std::string& name) {
    if (!layout.is(name, Mark::MlxEightBits) ||
        tensors.at(name).shape().back() % scheme->facts().group_size != 0)
      return false;
    precise.push_back(name);
    return true;
  });
  encode_weights(tensors, std::move(precise), scheme, layout);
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

class MlxDialect final : public TransformersDialect {
  std::string_view shard_format() const override { return "mlx"; }

  void convert(Checkpoint& model, const ModelLayout& layout, MovedExperts& experts,
               bool is_default_choice, Diagnostics& diagnostics) const override {
    model.dialect = this;
    model.is_converted = true;
    if (const Tensor& first = model.tensors.at(experts.chosen[0]); is_plain(first))
      note_declared_dtype(layout, first.dtype(), diagnostics);
    if (is_default_choice &&
        (model.loader == Loader::MlxLm || experts.stacked + experts.transposed > 0))
      encode_precise_weights(experts.chosen, model.tensors, layout);
    if (experts.stacked > 0 && layout.family().has(Mark::MlxShifted))
      finish_conversion(model.tensors, layout, diagnostics);
  }
};

}  // namespace

const Dialect& mlx_dialect() {
  static const MlxDialect dialect;
  return dialect;
}

std::optional<bool> has_mlx_norms(const Checkpoint& model) {
  // The converter transposes convolutions whenever it shifts the norms, and mlx-lm checks them too.
  for (const auto& [name, tensor] : model.tensors)
    if (is_short_convolution(name, tensor)) return tensor.shape().back() == 1;
  const auto format = model.metadata.find("format");
  if (format == model.metadata.end()) return std::nullopt;
  return format->second == mlx_dialect().shard_format();
}

void check_grafted_norms(Checkpoint& model, const Checkpoint& donor, const Tensors& grafted) {
  if (!ModelLayout(model).has(Trait::MlxShiftsNorms)) return;
  const std::optional<bool> donor_is_mlx = has_mlx_norms(donor);
  if (!donor_is_mlx || has_mlx_norms(model) != !*donor_is_mlx) return;
  for (const auto& [name, tensor] : grafted) {
    if (!name.ends_with("input_layernorm.weight") || !is_plain(tensor) ||
        tensor.data()->traits().computed)
      continue;
    model.deferred.push_back(
        {tensor,
         {code::kNormConvention,
          fmt::format(
              "MLX stores this family's norms as 1 + w and the Hub as w, but {} comes from a "
              "donor of the other kind; `add` {} to the grafted norms",
              name, *donor_is_mlx ? -1 : 1)}});
    return;
  }
}

}  // namespace graftfs
