#include <map>
#include <string>
#include <utility>
#include <vector>

#include "base/text.h"
#include "overlay/model/quant/reshape_weights.h"
#include "overlay/recipe/selection.h"

namespace graftfs {
namespace {

// Removes `{i}` from the captures, since the stack's name cannot depend on it.
uint64_t take_stack_place(Match& match, const Node& pattern) {
  const auto capture = match.captures.named.extract("i");
  if (capture.empty())
    pattern.refuse("'{}' needs {{i}}, the index of each tensor in the stack", pattern.text());
  const auto place = parse_unsigned(capture.mapped());
  if (!place)
    fail("{}: {{i}} is '{}', which is not a number; narrow the pattern", match.name,
         capture.mapped());
  return *place;
}

Checkpoint apply_stack(Checkpoint model, const Node& arguments, StepContext& context) {
  const auto& rules = arguments.entries();
  std::vector<Template> targets;
  targets.reserve(rules.size());
  for (const auto& rule : rules) targets.push_back(template_of(rule.second));

  // The members of each stack, by place.
  std::map<std::string, std::map<uint64_t, std::string>> stacks;
  for (Match& match : match_tensors(model.tensors, pattern_keys(arguments), context)) {
    const uint64_t place = take_stack_place(match, rules[match.pattern].first);
    const std::string target = targets[match.pattern].expand(match.captures);
    const auto [holder, placed] = stacks[target].try_emplace(place, match.name);
    if (!placed)
      fail("{} and {} would both be at index {} of {}; use every other capture in the template",
           holder->second, match.name, place, target);
  }

  std::vector<NamedTensor> stacked;
  for (const auto& [target, members] : stacks) {
    std::vector<Tensor> parts;
    for (const auto& [place, name] : members) {
      if (place != parts.size())
        fail("{} has no tensor for index {}, before {}; {{i}} must run from 0 without gaps", target,
             parts.size(), name);
      parts.push_back(model.tensors.extract(name).mapped());
    }
    stacked.push_back({target, with_context(target, [&] { return stack_weights(parts); })});
  }
  add_weights(model.tensors, stacked);
  return model;
}

}  // namespace

Step stack_step() {
  return {"stack",
          "Joins tensors along a new first axis, in the order of {i}",
          R"({"*.experts.{i}.w1.weight": "*.experts.w1.weight"})",
          Step::Form::Renames,
          {},
          apply_stack};
}

}  // namespace graftfs
