#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "codec/arithmetic.h"
#include "codec/ggml.h"
#include "overlay/model/quant/encoder.h"
#include "overlay/model/quant/format.h"
#include "overlay/model/quant/forms.h"
#include "overlay/tensor/arithmetic.h"
#include "overlay/tensor/reduction.h"
#include "overlay/tensor/reshape.h"

namespace graftfs {
namespace {

// Makes a job whose unit of work is one block.
Tensor block_job(JobSpec spec, Dtype dtype, const Shape& shape, uint64_t block) {
  spec.units = element_count(shape) / block;
  spec.outputs = {{byte_size(dtype, shape), byte_size(dtype, {block})}};
  return {dtype, shape, spec.units == 0 ? zero_data(0) : make_job(std::move(spec)).front()};
}

// Decodes each matrix and multiplies it by its factor, of which there is one, or one for each.
Tensor scaled_values(const Tensor& blocks, const Tensor* factors, Dtype dtype) {
  const Dtype from = blocks.dtype();
  if (!can_decode_blocks(from))
    fail(
        "graftfs can move {} but not decode it; start from a file of other types, such as IQ4_XS, "
        "Q2_K or Q3_K_M",
        dtype_name(from));
  const uint64_t width = dtype_width(from);
  const uint64_t matrices = factors != nullptr ? element_count(factors->shape()) : 1;
  const uint64_t each = blocks.data()->size() / width / std::max<uint64_t>(matrices, 1);
  const auto kernel = [=](const Pass& pass) {
    return run_by_matrix(pass, each, 1, [&](ConstBytes in, auto out, auto factor) {
      return decode_blocks(from, in, dtype, out[0], factor[0]);
    });
  };
  JobSpec spec{.label = fmt::format("{} {}", is_plain_float(from) ? "scale" : "dequantize",
                                    dtype_name(from)),
               .definition = fmt::format("2 {}", dtype_name(dtype)),
               .inputs = {{blocks.data(), width}},
               .kernel = kernel};
  if (factors != nullptr) spec.inputs.push_back({cast_tensor(*factors, Dtype::F32).data(), 0});
  return block_job(std::move(spec), dtype, blocks.shape(), dtype_block(from));
}

// FP8 and NVFP4 have little range, which the scale must make the values fill. It changes only by a
// power of two, so that a value which is the same as before keeps its digits.
float refitted_scale(float scale, float largest, Dtype dtype) {
  if (scale == 0) scale = 1;
  if (largest == 0 || !std::isfinite(largest / scale)) return scale;
  // Anything up to 464 rounds to E4M3's largest number.
  const float room = dtype == Dtype::NVFP4 ? 6 * 460 : 460;
  int exponent = 0;
  std::frexp(largest / scale / room, &exponent);
  return std::ldexp(scale, exponent);
}

// Returns the scales that suit the values, as F32, and their reciprocals.
std::array<Tensor, 2> scales_for(const Tensor& values, const Tensor& before, Dtype dtype) {
  const uint64_t count = element_count(before.shape()), size = count * sizeof(float);
  if (count == 0 || (count > 1 && (values.shape().size() != 3 || values.shape()[0] != count)))
    fail(step_key("skip"), "its shape {} does not fit its {} scales; `skip` it",
         shape_text(values.shape()), count);
  JobSpec spec{.label = "scale",
               .definition = fmt::format("1 {}", dtype_name(dtype)),
               .units = count,
               .inputs = {{cast_tensor(before, Dtype::F32).data(), sizeof(float)}},
               .outputs = {{size, sizeof(float)}, {size, sizeof(float)}}};
  for (uint64_t place = 0; (dtype == Dtype::NVFP4 || dtype == Dtype::F8_E4M3) && place < count;
       ++place)
    spec.reductions.push_back(largest_magnitude_of({count > 1 ? take(values, place) : values}));
  spec.kernel = [dtype](const Pass& pass) {
    std::vector<float> scales(pass.count), reciprocals;
    widen(Dtype::F32, pass.in[0], scales);
    for (float& scale : scales) {
      const auto& all = pass.job.reductions();
      const float largest = all.empty() ? 0 : all[pass.first + reciprocals.size()]->number();
      scale = refitted_scale(scale, largest, dtype);
      reciprocals.push_back(1 / scale);
    }
    return narrow(scales, Dtype::F32, pass.out[0]) && narrow(reciprocals, Dtype::F32, pass.out[1]);
  };
  const std::vector<DataPtr> outputs = make_job(std::move(spec));
  return {Tensor(Dtype::F32, before.shape(), outputs[0]), Tensor(Dtype::F32, {count}, outputs[1])};
}

// The unit is a row, since some types weigh a value by the size of its whole row.
Tensor weighted_blocks(const Tensor& tensor, Dtype dtype, const Tensor& importances) {
  const Shape& shape = tensor.shape();
  const uint64_t columns = shape.back(), rows = element_count(shape) / columns;
  const uint64_t matrices = shape.size() > 2 ? rows / shape[shape.size() - 2] : 1;
  if (importances.dtype() != Dtype::F32 || importances.shape() != Shape{matrices, columns})
    fail("importances of shape {} do not fit a weight of shape {}", shape_text(importances.shape()),
         shape_text(shape));
  const Dtype from = tensor.dtype();
  const auto kernel = [=](const Pass& pass) {
    return run_by_matrix(pass, rows / matrices, columns,
                         [&](ConstBytes in, auto out, auto weights) {
                           return encode_blocks(from, in, dtype, out[0], weights);
                         });
  };
  return block_job(
      {.label = fmt::format("quantize {}", dtype_name(dtype)),
       .definition = fmt::format("1 {} weighted {}", dtype_name(from), matrices),
       .inputs = {{float_data(tensor), byte_size(from, {columns})}, {importances.data(), 0}},
       .kernel = kernel,
       .rounds = from},
      dtype, shape, columns);
}

}  // namespace

Tensor encode_ggml(const Tensor& tensor, Dtype dtype, const Tensor* importances) {
  if (is_plain_float(dtype)) return cast_tensor(tensor, dtype);
  if (importances != nullptr && blocks_use_importances(dtype) && element_count(tensor.shape()) > 0)
    return weighted_blocks(tensor, dtype, *importances);
  const Dtype from = tensor.dtype();
  return block_job(
      {.label = fmt::format("quantize {}", dtype_name(dtype)),
       .definition = fmt::format("1 {}", dtype_name(from)),
       .inputs = {{float_data(tensor), byte_size(from, {dtype_block(dtype)})}},
       .kernel =
           [=](const Pass& pass) { return encode_blocks(from, pass.in[0], dtype, pass.out[0]); },
       .rounds = from},
      dtype, tensor.shape(), dtype_block(dtype));
}

Tensor encode_ggml_like(const Tensor& values, const Tensor& like) {
  const Quantized* joined = like.quantized();
  const Dtype dtype = joined != nullptr ? joined->parts.front().tensor.dtype() : like.dtype();
  if (!is_plain_float(dtype) && !can_encode_blocks(dtype))
    fail(step_key("skip"), "graftfs does not encode {}; `skip` it, and it stays {}",
         dtype_name(dtype), dtype_name(values.dtype()));
  if (joined == nullptr) return encode_ggml(values, dtype);

  Quantized weight = *joined;
  Tensor unscaled = values;
  for (QuantizedPart& part : weight.parts) {
    if (role_of(part) != PartRole::Scales) continue;
    const auto [scales, reciprocals] = scales_for(values, part.tensor, dtype);
    part.tensor = scales;
    unscaled = scaled_values(values, &reciprocals, Dtype::F32);
  }
  weight.parts.front().tensor = encode_ggml(unscaled, dtype);
  return {like.dtype(), values.shape(), std::move(weight)};
}

Tensor decode_ggml(const Tensor& weight, Dtype dtype) {
  const Quantized* joined = weight.quantized();
  if (joined == nullptr) return scaled_values(weight, nullptr, dtype);
  return scaled_values(joined->parts.front().tensor, find_part(*joined, PartRole::Scales), dtype);
}

}  // namespace graftfs
