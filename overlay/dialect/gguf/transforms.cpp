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
template <bool kBack>
Tensor rotary_pairs(const Tensor& tensor, const TransformContext& context) {
  const uint64_t half = context.settings.count("head_size / 2"),
                 rows = side_in_groups(tensor, 0, 2 * half);
  const DataPtr data = tensor.data();
  const uint64_t row = data->size() / rows;
  constexpr uint64_t kMostHeads = 4096;
  if (rows / half > 2 * kMostHeads) fail("it has over {} heads", kMostHeads);
  std::vector<DataPtr> runs;
  for (uint64_t first = 0; first < rows; first += 2 * half) {
    if (kBack)
      for (const uint64_t start : {first, first + 1})
        runs.push_back(weave(half, {{data, start * row, row, 2 * row}}));
    else
      runs.push_back(
          weave(half, {{data, first * row, row, row}, {data, (first + half) * row, row, row}}));
  }
  return {tensor.dtype(), tensor.shape(), join(runs)};
}

// The end of the axis has these three `sides`, of which the first two change places.
Tensor dealt(const Tensor& tensor, size_t axis, Shape sides) {
  if (const Dtype dtype = tensor.dtype(); is_block_type(dtype)) {
    Shape bytes = tensor.shape();
    bytes.back() = byte_size(dtype, {bytes.back()});
    if (axis + 1 == bytes.size()) sides.back() = byte_size(dtype, {sides.back()});
    return {dtype, tensor.shape(), dealt({Dtype::U8, bytes, tensor.data()}, axis, sides).data()};
  }
  const uint64_t side = tensor.shape()[axis], length = element_count(sides);
  const Tensor values = cut(tensor, axis, side - length, length);
  std::vector<size_t> axes{0, 1, 2, 3};
  axes.resize(tensor.shape().size() + 2);
  std::swap(axes[axis], axes[axis + 1]);
  Tensor moved = reshape(permute(unfolded(values, axis, sides), axes), values.shape());
  return side == length ? moved : concatenate({cut(tensor, axis, 0, side - length), moved}, axis);
}

constexpr std::string_view kValuesPerKey = "linear_num_value_heads / linear_num_key_heads",
                           kValueHeadSize = "linear_value_head_dim";

// transformers keeps the value heads of one key head together, and llama.cpp interleaves them. The
// value heads lie at the end of the axis, after any queries and keys. Unless they are `kWide`, each
// has one entry.
template <size_t kAxis, bool kWide, bool kBack>
Tensor value_heads(const Tensor& tensor, const TransformContext& context) {
  const uint64_t keys = context.settings.count("linear_num_key_heads"),
                 each = context.settings.count(kValuesPerKey),
                 size = kWide ? context.settings.count(kValueHeadSize) : 1;
  if (side_in_groups(tensor, kAxis, 1) / size < keys * each || tensor.shape().size() > 2)
    fail("its shape {} does not fit the config's value heads", shape_text(tensor.shape()));
  if (each == 1) return tensor;
  return dealt(tensor, kAxis, kBack ? Shape{each, keys, size} : Shape{keys, each, size});
}

// Takes the first or second half of each expert's rows.
template <uint64_t kPlace>
Tensor half_of_rows(const Tensor& tensor, const TransformContext& /*context*/) {
  const uint64_t half = side_in_groups(tensor, 1, 2) / 2;
  return cut(tensor, 1, kPlace * half, half);
}

Tensor joined_halves(const std::vector<Tensor>& parts, const TransformContext& /*context*/) {
  return concatenate(parts, 1);
}

template <uint64_t kPlace>
Tensor alternate_rows(const Tensor& tensor, const TransformContext& /*context*/) {
  const uint64_t half = side_in_groups(tensor, 1, 2) / 2;
  Shape shape = tensor.shape();
  shape[1] = half;
  return reshape(cut(unfolded(tensor, 1, {half, 2}), 2, kPlace, 1), shape);
}

Tensor joined_in_turn(const std::vector<Tensor>& parts, const TransformContext& /*context*/) {
  const Shape shape = concatenated_shape(parts, 1);
  std::vector<Tensor> rows;
  rows.reserve(parts.size());
  for (const Tensor& part : parts) rows.push_back(unfolded(part, 1, {part.shape()[1], 1}));
  return reshape(concatenate(rows, 2), shape);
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

Tensor joined_heads(const std::vector<Tensor>& parts, const TransformContext& /*context*/) {
  const Tensor heads = concatenate(parts, 1);
  return reshape(heads, {heads.shape()[0] * heads.shape()[1], heads.shape().back()});
}

// For each key head, Qwen3-Next has this many rows of queries, keys, values and gates.
std::array<uint64_t, 4> rows_of_key_head(const TransformContext& context) {
  const uint64_t key = context.settings.count("linear_key_head_dim"),
                 values =
                     context.settings.count(kValuesPerKey) * context.settings.count(kValueHeadSize);
  return {key, key, values, values};
}

// Takes those kinds of rows, one after the other, from all heads.
template <size_t kFirst, size_t kLast>
Tensor gathered_rows(const Tensor& tensor, const TransformContext& context) {
  const auto rows = rows_of_key_head(context);
  const uint64_t heads = context.settings.count("linear_num_key_heads"),
                 each = 2 * (rows[0] + rows[2]);
  if (tensor.shape().size() != 2 || side_in_groups(tensor, 0, each) / each != heads)
    fail("its shape {} does not fit the config's key heads", shape_text(tensor.shape()));
  const Tensor by_head = unfolded(tensor, 0, {heads, each});
  std::vector<Tensor> runs;
  for (uint64_t kind = 0, start = 0; kind <= kLast; start += rows.at(kind++))
    if (kind + 1 > kFirst)
      runs.push_back(reshape(cut(by_head, 1, start, rows.at(kind)),
                             {heads * rows.at(kind), tensor.shape()[1]}));
  return concatenate(runs, 0);
}

Tensor joined_by_key_head(const std::vector<Tensor>& parts, const TransformContext& context) {
  const Tensor all = concatenate(parts, 0);
  const uint64_t heads = context.settings.count("linear_num_key_heads");
  std::vector<Tensor> runs;
  uint64_t start = 0;
  for (const uint64_t rows : rows_of_key_head(context)) {
    if ((side_in_groups(all, 0, heads) - start) / heads < rows)
      fail("its shape {} does not fit the config's key heads", shape_text(all.shape()));
    runs.push_back(unfolded(cut(all, 0, start, heads * rows), 0, {heads, rows}));
    start += heads * rows;
  }
  return reshape(concatenate(runs, 1), all.shape());
}

template <uint64_t kPlace>
Tensor one_frame(const Tensor& tensor, const TransformContext& /*context*/) {
  Shape shape = tensor.shape();
  if (shape.size() != 5 || shape[2] != 2)
    fail("its shape {} is not that of a convolution over two frames", shape_text(shape));
  shape.erase(shape.begin() + 2);
  return reshape(cut(tensor, 2, kPlace, 1), shape);
}

Tensor transposed(const Tensor& tensor, const TransformContext& /*context*/) {
  return permute(tensor, {0, 2, 1});
}

// Qwen3-VL's stacks are stored either way round, and transformers tells which by their shape.
template <size_t kAxis>
Tensor hidden_axis(const Tensor& tensor, const TransformContext& context) {
  return side_in_groups(tensor, kAxis, 1) == context.settings.count("hidden_size")
             ? tensor
             : transformed("transposed", tensor, context);
}

Tensor unchanged(const Tensor& tensor, const TransformContext& /*context*/) { return tensor; }

Tensor squeezed(const Tensor& tensor, const TransformContext& /*context*/) {
  const uint64_t channels = side_in_groups(tensor, 0, 1);
  return reshape(tensor, {channels, tensor.shape().back()});
}

Tensor unsqueezed(const Tensor& tensor, const TransformContext& /*context*/) {
  return unfolded(tensor, 0, {side_in_groups(tensor, 0, 1), 1});
}

// The sum is in F32, since BF16 would round away much of a small weight.
template <int kSummand>
Tensor plus(const Tensor& tensor, const TransformContext& /*context*/) {
  return add_to_tensor(cast_tensor(tensor, Dtype::F32), kSummand);
}

// llama.cpp has no key for this scale, so it is folded into the query norm.
template <bool kBack>
Tensor query_scale(const Tensor& tensor, const TransformContext& context) {
  const double root = std::sqrt(assumed_query_scalar(context.gguf) /
                                context.settings.number("query_pre_attn_scalar"));
  return root == 1 ? tensor : scale_tensor(tensor, static_cast<float>(kBack ? 1 / root : root));
}

// It is computed in F64, so that every libm rounds alike.
template <bool kBack>
Tensor negative_exp(const Tensor& tensor, const TransformContext& /*context*/) {
  const auto kernel = [](const Pass& pass) {
    std::vector<float> values(pass.count);
    widen(Dtype::F32, pass.in[0], values);
    for (float& value : values) {
      const double wide = value;
      value = static_cast<float>(kBack ? std::log(-wide) : -std::exp(wide));
    }
    return narrow(values, Dtype::F32, pass.out[0]);
  };
  const DataPtr data = cast_tensor(tensor, Dtype::F32).data();
  const auto outputs = make_job({kBack ? "log-" : "-exp",
                                 "1",
                                 data->size() / sizeof(float),
                                 {{data, sizeof(float)}},
                                 {{data->size(), sizeof(float)}},
                                 kernel});
  return {Dtype::F32, tensor.shape(), outputs.front()};
}

struct GgufTransform {
  enum class Moves : uint8_t { Rows, ValueColumns, Values };

  Moves moves;
  Tensor (*apply)(const Tensor&, const TransformContext&);
  Tensor (*undo)(const Tensor&, const TransformContext&);
  // One that takes a part has this in place of `undo`. It gets all parts, in the table's order.
  Tensor (*join)(const std::vector<Tensor>&, const TransformContext&) = nullptr;
};

const GgufTransform& find_transform(std::string_view name) {
  using enum GgufTransform::Moves;
  static const std::map<std::string_view, GgufTransform> transforms{
      {"rotary_pairs", {Rows, rotary_pairs<false>, rotary_pairs<true>}},
      {"value_rows", {Rows, value_heads<0, true, false>, value_heads<0, true, true>}},
      {"value_columns", {ValueColumns, value_heads<1, true, false>, value_heads<1, true, true>}},
      {"value_heads", {Rows, value_heads<0, false, false>, value_heads<0, false, true>}},
      {"first_half", {Rows, half_of_rows<0>, nullptr, joined_halves}},
      {"second_half", {Rows, half_of_rows<1>, nullptr, joined_halves}},
      {"even_rows", {Rows, alternate_rows<0>, nullptr, joined_in_turn}},
      {"odd_rows", {Rows, alternate_rows<1>, nullptr, joined_in_turn}},
      {"latent_keys", {Rows, latent_part<false>, nullptr, joined_heads}},
      {"latent_values", {Rows, latent_part<true>, nullptr, joined_heads}},
      {"heads_qkv", {Rows, gathered_rows<0, 2>, nullptr, joined_by_key_head}},
      {"heads_gates", {Rows, gathered_rows<3, 3>, nullptr, joined_by_key_head}},
      {"first_frame", {Values, one_frame<0>, nullptr}},
      {"second_frame", {Values, one_frame<1>, nullptr}},
      {"transposed", {Values, transposed, transposed}},
      {"hidden_rows", {Rows, hidden_axis<1>, unchanged}},
      {"hidden_columns", {Rows, hidden_axis<2>, unchanged}},
      {"squeezed", {Values, squeezed, unsqueezed}},
      {"plus_one", {Values, plus<1>, plus<-1>}},
      {"query_scale", {Values, query_scale<false>, query_scale<true>}},
      {"negative_exp", {Values, negative_exp<false>, negative_exp<true>}}};
  return transforms.at(name);
}

void require_whole_blocks(std::string_view name, const Tensor& tensor,
                          const TransformContext& context) {
  if (is_block_type(tensor.dtype()) &&
      (tensor.shape().size() < 2 || !keeps_blocks(name, tensor.dtype(), context)))
    fail("llama.cpp has its values in another order or form ({}), which blocks of {} cannot follow",
         name, dtype_name(tensor.dtype()));
}

}  // namespace

bool keeps_blocks(std::string_view name, Dtype dtype, const TransformContext& context) {
  const GgufTransform::Moves moves = find_transform(name).moves;
  if (moves != GgufTransform::Moves::ValueColumns) return moves == GgufTransform::Moves::Rows;
  return context.settings.count(kValuesPerKey) == 1 ||
         context.settings.count(kValueHeadSize) % dtype_block(dtype) == 0;
}

Tensor transformed(std::string_view name, const Tensor& tensor, const TransformContext& context) {
  // The experts of gpt-oss come in blocks only with the orientation that llama.cpp wants.
  if (name == "transposed" && is_block_type(tensor.dtype()) &&
      context.gguf.family().contains("keeps_mxfp4"))
    return tensor;
  require_whole_blocks(name, tensor, context);
  return find_transform(name).apply(tensor, context);
}

Tensor untransformed(const std::vector<NameMap::GgufName>& targets, std::vector<Tensor> parts,
                     const TransformContext& context) {
  // Undoes the transforms from the last, until one has taken a part. Returns that one.
  const auto undo = [&](std::vector<std::string_view>& words, Tensor& tensor) {
    for (; !words.empty(); words.pop_back()) {
      require_whole_blocks(words.back(), tensor, context);
      const GgufTransform& transform = find_transform(words.back());
      if (transform.join != nullptr) return transform.join;
      tensor = transform.undo(tensor, context);
    }
    return decltype(GgufTransform::join)();
  };
  std::vector<std::string_view> words;
  decltype(GgufTransform::join) join_parts = nullptr;
  for (size_t i = 0; i < parts.size(); ++i) {
    words = targets[i].transforms;
    join_parts = undo(words, parts[i]);
  }
  if (join_parts == nullptr) return parts.front();
  Tensor whole = join_parts(parts, context);
  words.pop_back();
  undo(words, whole);
  return whole;
}

}  // namespace graftfs
