#include "base/text.h"
#include "overlay/model/lora/own_adapters.h"
#include "overlay/model/quant/decoded_weights.h"
#include "overlay/steps/lora.h"
#include "overlay/steps/step.h"
#include "overlay/suggestion.h"

// Each step has a line here. STEP(x) stands for the function x_step, which returns the step.
#define GRAFTFS_STEPS(STEP) \
  STEP(graft)               \
  STEP(strip)               \
  STEP(keep)                \
  STEP(rename)              \
  STEP(copy)                \
  STEP(layers)              \
  STEP(experts)             \
  STEP(lora)                \
  STEP(blend)               \
  STEP(cast)                \
  STEP(quantize)            \
  STEP(dequantize)          \
  STEP(repack)              \
  STEP(concat)              \
  STEP(split)               \
  STEP(stack)               \
  STEP(unstack)             \
  STEP(permute)             \
  STEP(resize)              \
  STEP(add)                 \
  STEP(scale)               \
  STEP(zero)                \
  STEP(config)              \
  STEP(files)               \
  STEP(expect)

namespace graftfs {

#define GRAFTFS_DECLARE_STEP(name) Step name##_step();
GRAFTFS_STEPS(GRAFTFS_DECLARE_STEP)

const std::vector<Step>& all_steps() {
#define GRAFTFS_LIST_STEP(name) name##_step(),
  static const std::vector<Step> steps{GRAFTFS_STEPS(GRAFTFS_LIST_STEP)};
  return steps;
}

const Step& find_step(const Node& name) {
  std::vector<std::string_view> names;
  for (const Step& step : all_steps()) {
    if (step.name == name.text()) return step;
    names.push_back(step.name);
  }
  name.refuse("unknown step '{}'{}", name.text(), suggestion(name.text(), names, "steps"));
}

Checkpoint apply_step(const std::string& name,
                      const std::vector<std::pair<std::string, Node>>& arguments, Checkpoint model,
                      StepContext& context) {
  const std::string place = arguments.front().second.place();
  const Step& step = find_step(Node::of_text(name, place));
  return step.apply(std::move(model), step.bind(Node::of_map(arguments, place)), context);
}

Checkpoint Step::apply(Checkpoint model, const Node& arguments, StepContext& context) const {
  // After these an adapter still fits. `lora` may be about to merge it in its own way.
  if (!is_one_of(name, {"cast", "config", "dequantize", "expect", "files", "lora"}))
    merge_loaded_adapter(model, context);
  if (is_one_of(name, {"experts", "layers"}))
    outgrow_other_adapters(model, fmt::format("it does not fit after `{}`", name), false, context);
  if (model.decoded.empty() || name == "dequantize")
    return change(std::move(model), arguments, context);
  const Tensors before = model.tensors;
  DecodedWeights known = model.decoded;
  model = change(std::move(model), arguments, context);
  known.insert(model.decoded.begin(), model.decoded.end());  // What the step itself found out.
  // These use them up, or leave the weights under their names.
  if (!is_one_of(name, {"quantize", "repack"}))
    model.decoded = follow_decoded(known, before, model.tensors);
  return model;
}

Node Step::bind(const Node& arguments) const {
  if (form == Form::Renames) return arguments;
  const RecipeKey& first = keys.front();
  // A source's own long form is a map too.
  const bool is_short =
      !arguments.is_map() || (first.takes == Takes::Source && arguments.find("path") != nullptr);
  if (form == Form::Keys || !is_short) return bind_keys(arguments, keys);
  Node map = Node::of_map({}, arguments.place());
  if (!arguments.is_null()) map.add(first.name, arguments);
  return bind_keys(map, keys);
}

}  // namespace graftfs
