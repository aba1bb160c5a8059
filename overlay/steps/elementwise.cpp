// The steps `add` and `scale`.

#include <utility>

#include "codec/arithmetic.h"
#include "overlay/steps/floats.h"
#include "overlay/steps/numbers.h"
#include "overlay/steps/selection.h"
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

Checkpoint apply_constant(std::string_view operation, ConstantKernel* kernel, Checkpoint model,
                          const Node& arguments, StepContext& context) {
  const Node& number = arguments.at("value");
  const float value = to_f32(number.number(), number);
  for (const std::string& name : select_tensors(model.tensors, arguments.at("tensors"), context)) {
    Tensor& tensor = model.tensors.at(name);
    tensor = with_context(name, [&] { return with_constant(tensor, operation, kernel, value); });
  }
  return model;
}

}  // namespace

Tensor add_to_tensor(const Tensor& tensor, float value) {
  return with_constant(tensor, "add", add_constant, value);
}

Step add_step() {
  return {"add",
          "Adds a constant to tensors",
          R"({tensors: "*.input_layernorm.weight", value: 1})",
          Step::Form::Keys,
          {{"tensors", Takes::Patterns, kRequired, "the tensors to change"},
           {"value", Takes::Number, kRequired, "the number to add"}},
          [](Checkpoint model, const Node& arguments, StepContext& context) {
            return apply_constant("add", add_constant, std::move(model), arguments, context);
          }};
}

Step scale_step() {
  return {"scale",
          "Multiplies tensors by a constant",
          R"({tensors: "*.down_proj.weight", value: 0.5})",
          Step::Form::Keys,
          {{"tensors", Takes::Patterns, kRequired, "the tensors to change"},
           {"value", Takes::Number, kRequired, "the factor"}},
          [](Checkpoint model, const Node& arguments, StepContext& context) {
            return apply_constant("scale", multiply_constant, std::move(model), arguments, context);
          }};
}

}  // namespace graftfs
