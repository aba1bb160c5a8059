// The steps `add` and `scale`.

#include <utility>

#include "overlay/recipe/numbers.h"
#include "overlay/recipe/selection.h"
#include "overlay/steps/floats.h"

namespace graftfs {
namespace {

Checkpoint apply_constant(Tensor (*operation)(const Tensor&, float), Checkpoint model,
                          const Node& arguments, StepContext& context) {
  const Node& number = arguments.at("value");
  const float value = to_f32(number.number(), number);
  for (const std::string& name : select_tensors(model.tensors, arguments.at("tensors"), context)) {
    Tensor& tensor = model.tensors.at(name);
    tensor = with_context(name, [&] { return operation(tensor, value); });
  }
  return model;
}

}  // namespace

Step add_step() {
  return {"add",
          "Adds a constant to tensors",
          R"({tensors: "*.input_layernorm.weight", value: 1})",
          Step::Form::Keys,
          {{"tensors", Takes::Patterns, kRequired, "the tensors to change"},
           {"value", Takes::Number, kRequired, "the number to add"}},
          [](Checkpoint model, const Node& arguments, StepContext& context) {
            return apply_constant(add_to_tensor, std::move(model), arguments, context);
          },
          Step::Gguf::Works};
}

Step scale_step() {
  return {"scale",
          "Multiplies tensors by a constant",
          R"({tensors: "*.down_proj.weight", value: 0.5})",
          Step::Form::Keys,
          {{"tensors", Takes::Patterns, kRequired, "the tensors to change"},
           {"value", Takes::Number, kRequired, "the factor"}},
          [](Checkpoint model, const Node& arguments, StepContext& context) {
            return apply_constant(scale_tensor, std::move(model), arguments, context);
          },
          Step::Gguf::Works};
}

}  // namespace graftfs
