#include <string>
#include <utility>
#include <vector>

#include "overlay/model/quant/reshape_weights.h"
#include "overlay/recipe/selection.h"
#include "overlay/tensor/reshape.h"

namespace graftfs {
namespace {

Checkpoint apply_unstack(Checkpoint model, const Node& arguments, StepContext& context) {
  const auto& rules = arguments.entries();
  std::vector<Template> targets;
  targets.reserve(rules.size());
  for (const auto& rule : rules) targets.push_back(template_of(rule.second));

  std::vector<NamedTensor> members;
  for (Match& match : match_tensors(model.tensors, pattern_keys(arguments), context)) {
    const Node& pattern = rules[match.pattern].first;
    if (match.captures.named.contains("i"))
      pattern.refuse("{{i}} is the index in the stack; give the pattern's capture another name");
    const Tensor whole = model.tensors.extract(match.name).mapped();
    with_context(match.name, [&] {
      const uint64_t count = whole.shape()[resolve_axis(whole.shape(), 0)];
      if (members.size() + count > kMaxTensors)
        fail("the result would have more than {} tensors", kMaxTensors);
      for (uint64_t place = 0; place < count; ++place) {
        match.captures.named["i"] = std::to_string(place);
        std::string name = targets[match.pattern].expand(match.captures);
        if (place == 1 && name == members.back().name)
          pattern.refuse("the template needs {{i}}, the index of each tensor in the stack");
        members.push_back({std::move(name), take_weight(whole, place)});
      }
    });
  }
  add_weights(model.tensors, members);
  return model;
}

}  // namespace

Step unstack_step() {
  return {"unstack",
          "Splits tensors along their first axis, with the index as {i}",
          R"({"*.experts.w1.weight": "*.experts.{i}.w1.weight"})",
          Step::Form::Renames,
          {},
          apply_unstack};
}

}  // namespace graftfs
