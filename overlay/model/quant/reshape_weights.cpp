#include "overlay/model/quant/reshape_weights.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "base/error.h"
#include "overlay/model/quant/format.h"
#include "overlay/tensor/reshape.h"

namespace graftfs {
namespace {

[[noreturn]] void refuse_move(const Tensor& weight, std::string_view cause) {
  fail("it is quantized ({}), and {}; put `dequantize` before this step",
       weight.quantized()->format->name, cause);
}

// Whether the part is one number that holds for every piece of the weight, as a global scale.
bool holds_for_whole_weight(const QuantFormat& format, const QuantizedPart& part) {
  const PartRole role = role_of(part);
  return element_count(part.tensor.shape()) == 1 &&
         (role == PartRole::GlobalScale || role == PartRole::Other ||
          (role != PartRole::Codes && format.block_rows == 0 &&
           format.offsets != QuantFormat::Offsets::PackedAlongRows));
}

// Moves one part of each weight. One index of the part stands for `block` indexes of the weight.
using PartMove = std::function<Tensor(const std::vector<Tensor>& parts, uint64_t block)>;

// Makes a weight of `shape` by moving the parts of `weights`. The axis of the move has `inner_axes`
// after it: 1 for a matrix's rows, and more for a stack of matrices.
Tensor move_parts(const std::vector<Tensor>& weights, Shape shape, size_t inner_axes,
                  const PartMove& move) {
  const Tensor& first = weights.front();
  Quantized result = *first.quantized();
  const QuantFormat& format = *result.format;
  if (!format.problem.empty())
    fail(
        "it is quantized, and can only be moved whole since {}; start from the unquantized "
        "model, as `dequantize` cannot read it either",
        format.problem);
  if (inner_axes == 0 || (inner_axes == 1 && format.transposed))
    refuse_move(first, "this axis runs across its scales");

  for (size_t i = 0; i < result.parts.size(); ++i) {
    QuantizedPart& part = result.parts[i];
    std::vector<Tensor> parts;
    parts.reserve(weights.size());
    for (const Tensor& weight : weights) parts.push_back(weight.quantized()->parts[i].tensor);
    const auto has_same_bytes = [&](const Tensor& other) {
      return other.data()->traits().digest == part.tensor.data()->traits().digest;
    };
    const uint64_t block_rows = format.transposed ? 1 : weight_rows_per_row(format, part);

    if (role_of(part) == PartRole::WeightShape)
      part.tensor = weight_shape_part(shape);
    else if (block_rows != 0)
      part.tensor = move(parts, inner_axes == 1 ? block_rows : 1);
    else if (!holds_for_whole_weight(format, part) || !std::ranges::all_of(parts, has_same_bytes))
      refuse_move(first, fmt::format("its {} cannot be cut or joined", part.suffix.substr(1)));
  }
  return {first.dtype(), std::move(shape), std::move(result)};
}

// Throws unless the weights are all plain, or all quantized alike.
bool are_quantized_alike(const std::vector<Tensor>& weights) {
  const auto found = std::ranges::find_if(weights, &Tensor::quantized);
  if (found == weights.end()) return false;
  const Quantized& model = *found->quantized();
  for (const Tensor& weight : weights) {
    const Quantized* other = weight.quantized();
    if (other == nullptr || !same_format(*model.format, *other->format) ||
        !std::ranges::equal(model.parts, other->parts, {}, &QuantizedPart::suffix,
                            &QuantizedPart::suffix))
      fail("the parts are not quantized alike ({} and {}); put `dequantize` before this step",
           model.format->name, other != nullptr ? other->format->name : "not at all");
  }
  return true;
}

void require_block_border(const Tensor& weight, uint64_t place, uint64_t block) {
  if (place % block != 0)
    refuse_move(weight, fmt::format("row {} is inside a block of {} rows", place, block));
}

Tensor with_suffixes_for(std::string_view name, const Tensor& weight) {
  const Quantized* old = weight.quantized();
  if (old == nullptr || old->parts.size() != 2 || !old->parts[1].suffix.ends_with("_scale_inv"))
    return weight;
  Quantized result = *old;
  result.parts[0].suffix = name.substr(module_of(name).size());
  result.parts[1].suffix = result.parts[0].suffix + "_scale_inv";
  return {weight.dtype(), weight.shape(), std::move(result)};
}

}  // namespace

Tensor cut_weight(const Tensor& weight, size_t axis, uint64_t start, uint64_t length) {
  if (weight.quantized() == nullptr) return cut(weight, axis, start, length);
  Shape shape = weight.shape();
  const uint64_t side = std::exchange(shape.at(axis), length);
  return move_parts({weight}, shape, shape.size() - 1 - axis,
                    [&](const std::vector<Tensor>& parts, uint64_t block) {
                      require_block_border(weight, start, block);
                      if (start + length != side)
                        require_block_border(weight, start + length, block);
                      return cut(parts[0], axis, start / block, ceil_div(length, block));
                    });
}

Tensor take_weight(const Tensor& weight, uint64_t place) {
  if (weight.quantized() == nullptr) return take(weight, place);
  const Shape shape(weight.shape().begin() + 1, weight.shape().end());
  if (shape.size() < 2) refuse_move(weight, "must stay a matrix");
  return move_parts({weight}, shape, shape.size(), [&](const std::vector<Tensor>& parts, uint64_t) {
    return take(parts[0], place);
  });
}

Tensor concatenate_weights(const std::vector<Tensor>& weights, size_t axis) {
  if (!are_quantized_alike(weights)) return concatenate(weights, axis);
  const Shape shape = concatenated_shape(weights, axis);
  return move_parts(weights, shape, shape.size() - 1 - axis,
                    [&](const std::vector<Tensor>& parts, uint64_t block) {
                      for (size_t i = 0; i + 1 < weights.size(); ++i)
                        require_block_border(weights[i], weights[i].shape()[axis], block);
                      return concatenate(parts, axis);
                    });
}

Tensor stack_weights(const std::vector<Tensor>& weights) {
  if (!are_quantized_alike(weights)) return stack(weights);
  return move_parts(weights, stacked_shape(weights), weights.front().shape().size(),
                    [](const std::vector<Tensor>& parts, uint64_t) { return stack(parts); });
}

Tensor take_alternate(const Tensor& weight, size_t axis, uint64_t place, uint64_t count) {
  Shape shape = weight.shape();
  shape.at(axis) /= count;
  if (weight.quantized() != nullptr)
    return move_parts({weight}, shape, shape.size() - 1 - axis,
                      [&](const std::vector<Tensor>& parts, uint64_t block) {
                        require_block_border(weight, 1, block);
                        return take_alternate(parts[0], axis, place, count);
                      });
  Shape paired = shape;
  paired.insert(paired.begin() + static_cast<ptrdiff_t>(axis) + 1, count);
  return reshape(cut(reshape(weight, paired), axis + 1, place, 1), shape);
}

Tensor pick_blocks(const Tensor& weight, size_t axis, uint64_t count, uint64_t length,
                   const std::vector<uint64_t>& chosen) {
  std::vector<Tensor> runs;
  for (size_t start = 0, end = 1; start < chosen.size(); start = end++) {
    while (end < chosen.size() && chosen[end] == chosen[end - 1] + 1) ++end;
    runs.push_back(cut_weight(weight, axis, chosen[start] * length, (end - start) * length));
  }
  if (const uint64_t rest = weight.shape()[axis] - count * length; rest > 0)
    runs.push_back(cut_weight(weight, axis, count * length, rest));
  return runs.size() == 1 ? runs.front() : concatenate_weights(runs, axis);
}

void add_weights(Tensors& tensors, const std::vector<NamedTensor>& weights) {
  for (const auto& [name, weight] : weights)
    add_tensor(tensors, name, with_suffixes_for(name, weight));
}

}  // namespace graftfs
