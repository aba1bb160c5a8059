#include <cmath>

#include "base/error.h"
#include "codec/arithmetic.h"
#include "overlay/dialect/gguf/block_keys.h"
#include "overlay/dialect/gguf/conversion.h"
#include "overlay/tensor/arithmetic.h"
#include "overlay/tensor/job.h"
#include "overlay/tensor/reshape.h"

namespace graftfs {
namespace {

// Returns the length of an axis. Throws unless it is a positive multiple of `group`.
uint64_t side_in_groups(const Tensor& tensor, size_t axis, uint64_t group) {
  const Shape& shape = tensor.shape();
  if (axis >= shape.size() || shape[axis] == 0 || shape[axis] % group != 0)
    fail("its shape {} does not fit the config, by which axis {} is a multiple of {}",
         shape_text(shape), axis, group);
  return shape[axis];
}

// Reshapes one axis into `sides`.
Tensor unfolded(const Tensor& tensor, size_t axis, const Shape& sides) {
  Shape shape = tensor.shape();
  const auto place = shape.erase(shape.begin() + static_cast<ptrdiff_t>(axis));
  shape.insert(place, sides.begin(), sides.end());
  return reshape(tensor, std::move(shape));
}

// transformers rotates row i of a head with row i + size / 2, and llama.cpp rotates neighbours.
Tensor rotary_pairs(const Tensor& tensor, const TransformContext& context) {
  const uint64_t half = context.settings.count("head_size / 2"),
                 rows = side_in_groups(tensor, 0, 2 * half);
  const DataPtr data = tensor.data();
  const uint64_t row = data->size() / rows;
  constexpr uint64_t kMostHeads = 4096;
  if (rows / half > 2 * kMostHeads) fail("it has over {} heads", kMostHeads);
  std::vector<DataPtr> heads;
  for (uint64_t first = 0; first < rows; first += 2 * half)
    heads.push_back(
        weave(half, {{data, first * row, row, row}, {data, (first + half) * row, row, row}}));
  return {tensor.dtype(), tensor.shape(), join(heads)};
}

// transformers keeps the value heads of one key head together, and llama.cpp interleaves them. The
// value heads lie at the end of the axis, after any queries and keys.
Tensor dealt_value_heads(const Tensor& tensor, size_t axis, uint64_t size,
                         const ModelSettings& settings) {
  const uint64_t keys = settings.count("linear_num_key_heads");
  const uint64_t each = settings.count("linear_num_value_heads / linear_num_key_heads");
  const uint64_t side = side_in_groups(tensor, axis, 1), length = keys * each * size;
  if (side < length || tensor.shape().size() > 2)
    fail("its shape {} does not fit the config's value heads", shape_text(tensor.shape()));
  if (each == 1) return tensor;
  const Tensor values = cut(tensor, axis, side - length, length);
  std::vector<size_t> axes{0, 1, 2, 3};
  axes.resize(tensor.shape().size() + 2);
  std::swap(axes[axis], axes[axis + 1]);
  Tensor dealt = reshape(permute(unfolded(values, axis, {keys, each, size}), axes), values.shape());
  return side == length ? dealt : concatenate({cut(tensor, axis, 0, side - length), dealt}, axis);
}

template <size_t kAxis>
Tensor value_sides(const Tensor& tensor, const TransformContext& context) {
  return dealt_value_heads(tensor, kAxis, context.settings.count("linear_value_head_dim"),
                           context.settings);
}

Tensor value_heads(const Tensor& tensor, const TransformContext& context) {
  return dealt_value_heads(tensor, 0, 1, context.settings);
}

// Takes the first or second half of each expert's rows.
template <uint64_t kPlace>
Tensor half_of_rows(const Tensor& tensor, const TransformContext& /*context*/) {
  const uint64_t half = side_in_groups(tensor, 1, 2) / 2;
  return cut(tensor, 1, kPlace * half, half);
}

template <uint64_t kPlace>
Tensor alternate_rows(const Tensor& tensor, const TransformContext& /*context*/) {
  const uint64_t half = side_in_groups(tensor, 1, 2) / 2;
  Shape shape = tensor.shape();
  shape[1] = half;
  return reshape(cut(unfolded(tensor, 1, {half, 2}), 2, kPlace, 1), shape);
}

// Each head's rows are its keys and then its values.
template <bool kValues>
Tensor latent_part(const Tensor& tensor, const TransformContext& context) {
  const uint64_t keys = context.settings.count("qk_nope_head_dim"),
                 values = context.settings.count("v_head_dim");
  const uint64_t heads = side_in_groups(tensor, 0, keys + values) / (keys + values);
  return cut(unfolded(tensor, 0, {heads, keys + values}), 1, kValues ? keys : 0,
             kValues ? values : keys);
}

// MXFP4 already has the orientation that llama.cpp wants.
Tensor transposed(const Tensor& tensor, const TransformContext& /*context*/) {
  return is_block_type(tensor.dtype()) ? tensor : permute(tensor, {0, 2, 1});
}

Tensor squeezed(const Tensor& tensor, const TransformContext& /*context*/) {
  const uint64_t channels = side_in_groups(tensor, 0, 1);
  return reshape(tensor, {channels, tensor.shape().back()});
}

// The sum is in F32, since BF16 would round away much of a small weight.
Tensor plus_one(const Tensor& tensor, const TransformContext& /*context*/) {
  return add_to_tensor(cast_tensor(tensor, Dtype::F32), 1);
}

// llama.cpp has no key for this scale, so it is folded into the query norm.
Tensor query_scale(const Tensor& tensor, const TransformContext& context) {
  const double ratio =
      assumed_query_scalar(context.gguf) / context.settings.number("query_pre_attn_scalar");
  return ratio == 1 ? tensor : scale_tensor(tensor, static_cast<float>(std::sqrt(ratio)));
}

// The exponential is computed in F64, so that every libm rounds alike.
Tensor negative_exp(const Tensor& tensor, const TransformContext& /*context*/) {
  const auto kernel = [](const Pass& pass) {
    std::vector<float> values(pass.count);
    widen(Dtype::F32, pass.in[0], values);
    for (float& value : values) value = static_cast<float>(-std::exp(static_cast<double>(value)));
    return narrow(values, Dtype::F32, pass.out[0]);
  };
  const DataPtr data = cast_tensor(tensor, Dtype::F32).data();
  const auto outputs = make_job({"-exp",
                                 "1",
                                 data->size() / sizeof(float),
                                 {{data, sizeof(float)}},
                                 {{data->size(), sizeof(float)}},
                                 kernel});
  return {Dtype::F32, tensor.shape(), outputs.front()};
}

}  // namespace

Tensor transformed(std::string_view name, const Tensor& tensor, const TransformContext& context) {
  static const std::map<std::string_view, Tensor (*)(const Tensor&, const TransformContext&)>
      transforms{{"rotary_pairs", rotary_pairs},
                 {"value_rows", value_sides<0>},
                 {"value_columns", value_sides<1>},
                 {"value_heads", value_heads},
                 {"first_half", half_of_rows<0>},
                 {"second_half", half_of_rows<1>},
                 {"even_rows", alternate_rows<0>},
                 {"odd_rows", alternate_rows<1>},
                 {"latent_keys", latent_part<false>},
                 {"latent_values", latent_part<true>},
                 {"transposed", transposed},
                 {"squeezed", squeezed},
                 {"plus_one", plus_one},
                 {"query_scale", query_scale},
                 {"negative_exp", negative_exp}};
  return transforms.at(name)(tensor, context);
}

}  // namespace graftfs
