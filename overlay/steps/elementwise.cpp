#include "overlay/steps/elementwise.h"

#include <utility>

#include "overlay/steps/numbers.h"
#include "overlay/steps/selection.h"
#include "overlay/tensor/job.h"

namespace graftfs {
namespace {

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

}  // namespace

const DataPtr& float_data(const Tensor& tensor) {
  const DataPtr& data = tensor.data();
  if (!is_plain_float(tensor.dtype()))
    fail("arithmetic needs BF16, F16 or F32, not {}; leave it out of `tensors`",
         dtype_name(tensor.dtype()));
  return data;
}

Checkpoint apply_constant(std::string_view operation, ConstantKernel* kernel, Checkpoint model,
                          const Node& arguments, StepContext& context) {
  arguments.allow_keys({"tensors", "value"});
  const Node& number = arguments.at("value");
  const float value = to_f32(number.number(), number);
  for (const std::string& name : select_tensors(model.tensors, arguments.at("tensors"), context)) {
    Tensor& tensor = model.tensors.at(name);
    tensor = with_context(name, [&] { return with_constant(tensor, operation, kernel, value); });
  }
  return model;
}

}  // namespace graftfs
