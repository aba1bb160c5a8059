#include <numeric>
#include <utility>
#include <vector>

#include "overlay/model/quant/reshape_weights.h"
#include "overlay/recipe/numbers.h"
#include "overlay/recipe/selection.h"
#include "overlay/tensor/reshape.h"

namespace graftfs {
namespace {

// So that the sum of the sizes cannot overflow.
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

}  // namespace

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

}  // namespace graftfs
