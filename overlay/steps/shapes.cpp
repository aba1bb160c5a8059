// The steps that cut, join and reorder the axes of tensors.

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>
#include <utility>

#include "base/text.h"
#include "overlay/model/layout/model_layout.h"
#include "overlay/model/quant/reshape_weights.h"
#include "overlay/recipe/selection.h"
#include "overlay/steps/step.h"
#include "overlay/tensor/reshape.h"

namespace graftfs {
namespace {

// Maps each set of captures to the name that each pattern matched.
using ConcatGroups = std::map<Captures, std::vector<const std::string*>>;

ConcatGroups group_by_captures(const std::vector<Match>& matches,
                               const std::vector<Node>& patterns) {
  ConcatGroups groups;
  for (const Match& match : matches) {
    auto& names = groups.try_emplace(match.captures, patterns.size()).first->second;
    if (const std::string* other = std::exchange(names[match.pattern], &match.name))
      fail("{} and {} both match '{}' with the same captures; capture what tells them apart",
           *other, match.name, patterns[match.pattern].text());
  }
  for (const auto& [captures, names] : groups) {
    const auto missing = std::ranges::find(names, nullptr);
    if (missing == names.end()) continue;
    const std::string* found = *std::ranges::find_if(names, std::identity{});
    fail("{} has no partner that matches '{}'; every pattern must match with the same captures",
         *found, patterns[static_cast<size_t>(missing - names.begin())].text());
  }
  return groups;
}

Checkpoint apply_concat(Checkpoint model, const Node& arguments, StepContext& context) {
  const Node& patterns = arguments.at("tensors");
  const Template into = template_of(arguments.at("into"));
  const int64_t axis = arguments.at("axis").integer();
  if (patterns.items().size() < 2)
    patterns.refuse("concat needs a pattern for each part, so at least two");

  const std::vector<Match> matches = match_tensors(model.tensors, patterns, context);
  std::vector<NamedTensor> fused;
  for (const auto& [captures, names] : group_by_captures(matches, patterns.items())) {
    std::vector<Tensor> parts;
    for (const std::string* name : names) parts.push_back(model.tensors.extract(*name).mapped());
    fused.push_back({into.expand(captures), with_context(*names[0], [&] {
                       return concatenate_weights(parts, resolve_axis(parts[0].shape(), axis));
                     })});
  }
  add_weights(model.tensors, fused);
  return model;
}

// The limit keeps the sum of the sizes from overflowing.
constexpr size_t kMaxSplitParts = 10'000;

// `sizes` is empty for equal parts.
std::vector<Tensor> split_tensor(const Tensor& tensor, int64_t signed_axis, size_t count,
                                 Shape sizes) {
  const size_t axis = resolve_axis(tensor.shape(), signed_axis);
  const uint64_t side = tensor.shape()[axis];
  if (sizes.empty() && side % count != 0)
    fail("axis {} of shape {} does not divide into {} equal parts; give `sizes`", axis,
         shape_text(tensor.shape()), count);
  if (sizes.empty()) sizes.assign(count, side / count);
  if (const uint64_t total = std::reduce(sizes.begin(), sizes.end()); total != side)
    fail("`sizes` add up to {}, but axis {} of shape {} has {}", total, axis,
         shape_text(tensor.shape()), side);

  std::vector<Tensor> parts;
  uint64_t start = 0;
  for (const uint64_t size : sizes) {
    parts.push_back(cut_weight(tensor, axis, start, size));
    start += size;
  }
  return parts;
}

Checkpoint apply_split(Checkpoint model, const Node& arguments, StepContext& context) {
  const int64_t axis = arguments.at("axis").integer();
  std::vector<Template> into;
  for (const Node& text : arguments.at("into").items()) into.push_back(template_of(text));
  if (into.size() < 2 || into.size() > kMaxSplitParts)
    arguments.at("into").refuse("`into` takes a name for each of 2 to {} parts", kMaxSplitParts);
  Shape sizes;
  if (const Node* given = arguments.find("sizes")) {
    for (const Node& size : given->items()) sizes.push_back(side_of(size));
    if (sizes.size() != into.size())
      given->refuse("`into` has {} names, so `sizes` needs as many, not {}", into.size(),
                    sizes.size());
  }

  const std::vector<Match> matches = match_tensors(model.tensors, arguments.at("tensors"), context);
  if (matches.size() * into.size() > kMaxTensors)
    fail("the result would have more than {} tensors", kMaxTensors);
  std::vector<NamedTensor> pieces;
  for (const Match& match : matches) {
    const Tensor whole = model.tensors.extract(match.name).mapped();
    const std::vector<Tensor> parts =
        with_context(match.name, [&] { return split_tensor(whole, axis, into.size(), sizes); });
    for (size_t i = 0; i < parts.size(); ++i)
      pieces.push_back({into[i].expand(match.captures), parts[i]});
  }
  add_weights(model.tensors, pieces);
  return model;
}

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

Checkpoint apply_permute(Checkpoint model, const Node& arguments, StepContext& context) {
  std::vector<int64_t> signed_axes;
  for (const Node& axis : arguments.at("axes").items()) signed_axes.push_back(axis.integer());

  for (const std::string& name : select_tensors(model.tensors, arguments.at("tensors"), context)) {
    Tensor& tensor = model.tensors.at(name);
    tensor = with_context(name, [&] {
      std::vector<size_t> axes;
      axes.reserve(signed_axes.size());
      for (const int64_t axis : signed_axes) axes.push_back(resolve_axis(tensor.shape(), axis));
      return permute(tensor, axes);
    });
  }
  return model;
}

Tensor resize_tensor(const Tensor& tensor, size_t axis, uint64_t size) {
  Shape padding = tensor.shape();
  if (size <= padding[axis]) return cut(tensor, axis, 0, size);
  padding[axis] = size - padding[axis];
  return concatenate({tensor, zeros(tensor.dtype(), std::move(padding))}, axis);
}

Checkpoint apply_resize(Checkpoint model, const Node& arguments, StepContext& context) {
  const int64_t axis = arguments.at("axis").integer();
  const uint64_t size = side_of(arguments.at("size"));

  Tensors before;
  for (const std::string& name : select_tensors(model.tensors, arguments.at("tensors"), context)) {
    Tensor& tensor = model.tensors.at(name);
    before.emplace(name, tensor);
    tensor = with_context(name, [&] {
      tensor.data();  // Refuses a quantized weight.
      return resize_tensor(tensor, resolve_axis(tensor.shape(), axis), size);
    });
  }
  // The config follows once no embedding or head has the old size, which may take several steps.
  const ModelLayout layout(model);
  const auto spans = [&](const auto& entry) { return layout.spans_vocabulary(entry); };
  if (std::ranges::any_of(before, spans) && std::ranges::none_of(model.tensors, spans))
    set_vocabulary_size(model, size, context);
  return model;
}

}  // namespace

Step concat_step() {
  return {"concat",
          "Joins tensors along an axis",
          R"({tensors: ["*.gate.weight", "*.up.weight"], into: "*.gate_up.weight"})",
          Step::Form::Keys,
          {{"tensors", Takes::Patterns, kRequired, "a pattern for each part, in order"},
           {"into", Takes::Text, kRequired, "the template for the new name"},
           {"axis", Takes::Integer, "0", "the axis, counted from the end if negative"}},
          apply_concat};
}

Step split_step() {
  return {"split",
          "Splits tensors along an axis",
          R"({tensors: "*.gate_up.weight", into: ["*.gate.weight", "*.up.weight"]})",
          Step::Form::Keys,
          {{"tensors", Takes::Patterns, kRequired, "the tensors to split"},
           {"into", Takes::Texts, kRequired, "a template for the name of each part"},
           {"axis", Takes::Integer, "0", "the axis, counted from the end if negative"},
           {"sizes", Takes::Integers, kOptional, "the size of each part, if they are not equal"}},
          apply_split};
}

Step stack_step() {
  return {"stack",
          "Joins tensors along a new first axis, in the order of {i}",
          R"({"*.experts.{i}.w1.weight": "*.experts.w1.weight"})",
          Step::Form::Renames,
          {},
          apply_stack};
}

Step unstack_step() {
  return {"unstack",
          "Splits tensors along their first axis, with the index as {i}",
          R"({"*.experts.w1.weight": "*.experts.{i}.w1.weight"})",
          Step::Form::Renames,
          {},
          apply_unstack};
}

Step permute_step() {
  return {"permute",
          "Reorders the axes of tensors",
          R"({tensors: "*.c_attn.weight", axes: [1, 0]})",
          Step::Form::Keys,
          {{"tensors", Takes::Patterns, kRequired, "the tensors to change"},
           {"axes", Takes::Integers, kRequired,
            "the old axes in their new order, as in torch.permute"}},
          apply_permute};
}

Step resize_step() {
  return {"resize",
          "Cuts an axis, or pads it with zeros",
          "{tensors: lm_head.weight, size: 152064}",
          Step::Form::Keys,
          {{"tensors", Takes::Patterns, kRequired, "the tensors to change"},
           {"size", Takes::Integer, kRequired, "the new length of the axis"},
           {"axis", Takes::Integer, "0", "the axis, counted from the end if negative"}},
          apply_resize};
}

}  // namespace graftfs
