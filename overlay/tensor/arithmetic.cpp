#include "overlay/tensor/arithmetic.h"

#include <cstring>

#include "base/error.h"
#include "codec/arithmetic.h"
#include "overlay/tensor/job.h"

namespace graftfs {
namespace {

using ConstantKernel = bool(Dtype dtype, ConstBytes in, float value, Bytes out);

Tensor with_constant(const Tensor& tensor, std::string_view operation, ConstantKernel* kernel,
                     float value) {
  const DataPtr& input = float_data(tensor);
  if (input->size() == 0) return tensor;
  const Dtype dtype = tensor.dtype();
  const uint64_t width = dtype_width(dtype);
  const auto outputs = make_job({
      .label = fmt::format("{} {}", operation, value),
      .definition = fmt::format("1 {} {:a}", dtype_name(dtype), value),
      .units = input->size() / width,
      .inputs = {{input, width}},
      .outputs = {{input->size(), width}},
      .kernel = [=](const Pass& pass) { return kernel(dtype, pass.in[0], value, pass.out[0]); },
  });
  return {dtype, tensor.shape(), outputs[0]};
}

bool cast_pass(Dtype from, Dtype to, const Pass& pass) {
  if (is_plain_float(from)) return convert(from, pass.in[0], to, pass.out[0]);
  std::vector<float> values(pass.count);
  if (from == Dtype::F64) {
    for (size_t i = 0; i < values.size(); ++i) {
      double value = 0;
      std::memcpy(&value, &pass.in[0][i * sizeof value], sizeof value);
      values[i] = static_cast<float>(value);
    }
  } else {
    widen(from, pass.in[0], values);
  }
  return narrow(values, to, pass.out[0]);
}

}  // namespace

DataPtr float_data(const Tensor& tensor) {
  DataPtr data = tensor.data();
  if (is_block_type(tensor.dtype()))
    fail("it is quantized as {}; put a `dequantize` step before this one",
         dtype_name(tensor.dtype()));
  if (!is_plain_float(tensor.dtype()))
    fail(step_key("tensors"),
         "arithmetic needs BF16, F16 or F32, not {}; leave it out of `tensors`",
         dtype_name(tensor.dtype()));
  return data;
}

Tensor add_to_tensor(const Tensor& tensor, float value) {
  return with_constant(tensor, "add", add_constant, value);
}

Tensor scale_tensor(const Tensor& tensor, float value) {
  return with_constant(tensor, "scale", multiply_constant, value);
}

Tensor cast_tensor(const Tensor& tensor, Dtype to) {
  const DataPtr& input = tensor.data();
  const Dtype from = tensor.dtype();
  if (from == to) return tensor;
  if (input->size() == 0) return {to, tensor.shape(), input};
  const auto outputs = make_job({
      .label = fmt::format("cast {}", dtype_name(to)),
      .definition = fmt::format("1 {}", dtype_name(from)),
      .units = element_count(tensor.shape()),
      .inputs = {{input, dtype_width(from)}},
      .outputs = {{byte_size(to, tensor.shape()), dtype_width(to)}},
      .kernel = [from, to](const Pass& pass) { return cast_pass(from, to, pass); },
      .rounds = from,
  });
  return {to, tensor.shape(), outputs[0]};
}

}  // namespace graftfs
