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

Tensor decode_ggml(const Tensor& tensor, Dtype dtype) {
  const Dtype from = tensor.dtype();
  if (!can_decode_blocks(from)) fail("graftfs does not decode {}", dtype_name(from));
  const auto kernel = [from](const Pass& pass) {
    std::vector<float> values(pass.count * dtype_block(from));
    decode_blocks(from, pass.in[0], values);
    std::ranges::copy(std::as_bytes(std::span(values)), pass.out[0].begin());
    return true;
  };
  JobSpec spec{.label = fmt::format("dequantize {}", dtype_name(from)),
               .definition = "1",
               .inputs = {{tensor.data(), dtype_width(from)}},
               .kernel = kernel};
  return cast_tensor(block_job(std::move(spec), Dtype::F32, tensor.shape(), dtype_block(from)),
                     dtype);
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
