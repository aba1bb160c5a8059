#include <algorithm>

#include "base/error.h"
#include "codec/ggml.h"
#include "overlay/model/quant/format.h"
#include "overlay/model/quant/forms.h"
#include "overlay/tensor/arithmetic.h"
#include "overlay/tensor/job.h"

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
  const uint64_t width = dtype_width(from), value_bytes = byte_size(dtype, {dtype_block(from)});
  const uint64_t matrices = factors != nullptr ? element_count(factors->shape()) : 1;
  const uint64_t each = blocks.data()->size() / width / std::max<uint64_t>(matrices, 1);
  const auto kernel = [=](const Pass& pass) {
    for (uint64_t done = 0, count = 0; done < pass.count; done += count) {
      const uint64_t unit = pass.first + done;
      count = std::min(pass.count - done, each - unit % each);
      float factor = 1;
      if (const auto& inputs = pass.job.inputs(); inputs.size() > 1)
        inputs[1].data->read(unit / each * sizeof factor,
                             std::as_writable_bytes(std::span(&factor, 1)));
      if (!decode_blocks(from, pass.in[0].subspan(done * width, count * width), dtype,
                         pass.out[0].subspan(done * value_bytes, count * value_bytes), factor))
        return false;
    }
    return true;
  };
  JobSpec spec{.label = fmt::format("{} {}", is_plain_float(from) ? "scale" : "dequantize",
                                    dtype_name(from)),
               .definition = fmt::format("2 {}", dtype_name(dtype)),
               .inputs = {{blocks.data(), width}},
               .kernel = kernel};
  if (factors != nullptr) spec.inputs.push_back({cast_tensor(*factors, Dtype::F32).data(), 0});
  return block_job(std::move(spec), dtype, blocks.shape(), dtype_block(from));
}

}  // namespace

Tensor encode_ggml(const Tensor& tensor, Dtype dtype) {
  if (!is_block_type(dtype)) return cast_tensor(tensor, dtype);
  const Dtype from = tensor.dtype();
  return block_job(
      {.label = fmt::format("quantize {}", dtype_name(dtype)),
       .definition = fmt::format("1 {}", dtype_name(from)),
       .inputs = {{float_data(tensor), byte_size(from, {dtype_block(dtype)})}},
       .kernel =
           [=](const Pass& pass) { return encode_blocks(from, pass.in[0], dtype, pass.out[0]); }},
      dtype, tensor.shape(), dtype_block(dtype));
}

Tensor encode_ggml_like(const Tensor& values, const Tensor& like) {
  return encode_ggml(values, like.dtype());
}

Tensor decode_ggml(const Tensor& weight, Dtype dtype) {
  const Quantized* joined = weight.quantized();
  if (joined == nullptr) return scaled_values(weight, nullptr, dtype);
  return scaled_values(joined->parts.front().tensor, find_part(*joined, PartRole::Scales), dtype);
}

Tensor repacked_mxfp4(const Quantized& weight) {
  if (!weight.format->problem.empty()) throw Error(weight.format->problem);
  const Tensor &codes = weight.parts.front().tensor, &scales = *find_part(weight, PartRole::Scales);
  Shape shape = scales.shape();
  shape.back() *= dtype_block(Dtype::MXFP4);
  const auto kernel = [](const Pass& pass) {
    repack_mxfp4(pass.in[0], pass.in[1], pass.out[0]);
    // An E8M0 scale of 0xFF is NaN.
    return std::ranges::count(pass.in[1], std::byte{0xFF}) == 0;
  };
  if (codes.data()->size() != element_count(shape) / 2) fail("its codes and scales do not match");
  return block_job({.label = "repack MXFP4",
                    .definition = "1",
                    .inputs = {{codes.data(), dtype_block(Dtype::MXFP4) / 2}, {scales.data(), 1}},
                    .kernel = kernel},
                   Dtype::MXFP4, shape, dtype_block(Dtype::MXFP4));
}

}  // namespace graftfs
