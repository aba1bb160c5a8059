#include <algorithm>
#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "overlay/model/quant/reshape_weights.h"
#include "overlay/recipe/selection.h"
#include "overlay/tensor/reshape.h"

namespace graftfs {
namespace {

// For each set of captures, the name that each pattern matched.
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

}  // namespace graftfs
