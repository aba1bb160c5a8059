#include "overlay/model/lora/merge_target.h"

#include <algorithm>

#include "base/error.h"
#include "overlay/model/layout/experts.h"
#include "overlay/source/file_names.h"
#include "overlay/tensor/reshape.h"

namespace graftfs {
namespace {

constexpr std::string_view kInnerWrapper = ".base_layer";

// Removes the wrappers from the end of a path, and returns how many there were.
size_t unwrap(std::string& path) {
  size_t depth = 0;
  for (; path.ends_with(kInnerWrapper); ++depth) path.resize(path.size() - kInnerWrapper.size());
  return depth;
}

// PEFT wraps a module once for each targeted parameter, and saves no name for them. The last that
// the module declares is the outermost, and experts declare `down_proj` last.
std::vector<std::string> wrapped_parameters(const std::string& module, const LoraOptions& options,
                                            const NameIndex& index) {
  std::vector<std::string> leaves;
  for (const std::string& target : options.target_parameters) {
    const std::string leaf(leaf_of(target)), name = fmt::format("{}.{}", module, leaf);
    if (("." + name).ends_with("." + target) && std::ranges::count(leaves, leaf) == 0 &&
        !index.find(name).empty())
      leaves.push_back(leaf);
  }
  std::ranges::sort(leaves, std::greater(), [](const std::string& leaf) {
    return std::pair(is_down_projection(leaf), leaf);
  });
  return leaves;
}

Shape lora_delta_shape(const AdaptedModule& module) {
  return {module.b->tensor.shape()[0], module.a->tensor.shape()[1]};
}

constexpr uint64_t kMaxLoraRank = 16'384;

// Returns the delta's shape in the orientation of the stored weight.
Shape shape_of_delta(const LoraDelta& delta) {
  const uint64_t outputs = delta.b.shape()[0], inputs = delta.a.shape()[1];
  return delta.transposed ? Shape{inputs, outputs} : Shape{outputs, inputs};
}

// Cuts the delta to a range along one axis of the weight.
LoraDelta cut_delta(LoraDelta delta, size_t axis, uint64_t first, uint64_t count) {
  if (delta.transposed == (axis == 0)) {
    delta.a = cut(delta.a, 1, first, count);
    return delta;
  }
  delta.b = cut(delta.b, 0, first, count);
  if (delta.magnitude) delta.magnitude = cut(*delta.magnitude, 0, first, count);
  return delta;
}

// Merges the delta into the range of `weight` that starts at `first` along an axis.
Tensor merge_within(const Tensor& weight, size_t axis, uint64_t first, const LoraDelta& delta) {
  const uint64_t count = shape_of_delta(delta)[axis], side = weight.shape()[axis];
  Tensor merged = merge_lora_weight(cut(weight, axis, first, count), delta);
  if (count == side) return merged;
  return concatenate(
      {cut(weight, axis, 0, first), merged, cut(weight, axis, first + count, side - first - count)},
      axis);
}

[[noreturn]] void refuse_misfit(const LoraTarget& target, const Shape& shape) {
  const AdaptedModule& module = *target.module;
  fail(
      "'{}' is {}, which the adapter's '{}' {} and '{}' {} do not fit; is it an adapter for this "
      "model?",
      target.name, shape_text(shape), module.a->name, shape_text(module.a->tensor.shape()),
      module.b->name, shape_text(module.b->tensor.shape()));
}

}  // namespace

std::vector<LoraTarget> find_targets(const LoraAdapter& adapter, const NameIndex& index) {
  std::vector<LoraTarget> targets;
  for (const auto& [path, module] : adapter.modules) {
    if (!module.a) continue;
    LoraTarget target{&module, path + ".weight", module.path, false, {}};
    std::string holder = path;
    const size_t depth = unwrap(holder);
    if (const auto leaves = wrapped_parameters(holder, adapter.options, index);
        depth < leaves.size()) {
      unwrap(target.setting);
      target.setting += "." + leaves[depth];
      target.name = fmt::format("{}.{}", holder, leaves[depth]);
      target.is_parameter = true;
    }
    target.stored = module.stored.empty() ? index.find(target.name) : module.stored;
    targets.push_back(std::move(target));
  }
  return targets;
}

Tensor& adapter_target(Tensors& tensors, const std::string& name, const NamedTensor& user) {
  if (const auto found = tensors.find(name); found != tensors.end()) return found->second;
  const auto nearest = closest_keys(name, tensors, 1);
  fail(step_key("rename"),
       "the adapter's '{}' would be unused, since the model has no '{}'{}; map modules with "
       "`rename`",
       user.name, name, nearest.empty() ? "" : fmt::format(" (the closest is '{}')", nearest[0]));
}

LoraOrientation::LoraOrientation(const Tensors& model, const ModelLayout& layout,
                                 const LoraAdapter& adapter)
    : model_(model), layout_(layout), fan_in_fan_out_(adapter.options.fan_in_fan_out) {
  for (const auto& [path, module] : adapter.modules) {
    const auto weight = model.find(path + ".weight");
    if (!module.a || module.embedding || weight == model.end() ||
        layout.is_output_head(weight->first))
      continue;
    const Shape delta = lora_delta_shape(module);
    if (delta[0] != delta[1] && weight->second.shape() == delta) fan_in_fan_out_ = false;
  }
}

bool LoraOrientation::is_transposed(const std::string& name, const AdaptedModule& module) const {
  const Shape& shape = model_.at(name).shape();
  const Shape straight = lora_delta_shape(module), turned = {straight[1], straight[0]};
  const bool expected =
      module.embedding || layout_.is(name, Mark::Transposed) ||
      (!layout_.is_output_head(name) && is_conv1d(model_, name).value_or(fan_in_fan_out_));
  if (shape == (expected ? turned : straight)) return expected;
  if (shape == straight && !module.embedding) return false;
  fail("'{}' is {}, but the adapter's '{}' and '{}' make {}; is it an adapter for this model?",
       name, shape_text(shape), module.a->name, module.b->name,
       shape_text(expected ? turned : straight));
}

TargetMerger::TargetMerger(Tensors& tensors, const ModelLayout& layout, const LoraAdapter& adapter,
                           const std::vector<LoraTarget>& targets)
    : tensors_(tensors),
      layout_(layout),
      adapter_(adapter),
      orientation_(tensors, layout, adapter) {
  for (const LoraTarget& target : targets)
    if (const Shape& b = target.module->b->tensor.shape(); b.size() == 2)
      for (const StoredRows& run : target.stored)
        if (run.parts.size() > 1) outputs_[run.parts[run.part]] = b[0];
}

Tensor& TargetMerger::float_target(const std::string& name, const NamedTensor& user) {
  Tensor& tensor = adapter_target(tensors_, name, user);
  with_context(name, [&] {
    if (tensor.data() && !is_plain_float(tensor.dtype()))
      fail("it is {}, but an adapter merges only into BF16, F16 or F32",
           dtype_name(tensor.dtype()));
  });
  return tensor;
}

void TargetMerger::check_rank(const LoraTarget& target, uint64_t rank, uint64_t experts) const {
  const std::string& name = target.module->a->name;
  if (experts == 0 || rank / experts == 0 || rank / experts > kMaxLoraRank)
    fail("the adapter's '{}' has rank {}; it must be from 1 to {}", name, rank, kMaxLoraRank);
  const double wanted = adapter_.options.rank.of(target.setting) * static_cast<double>(experts);
  if (wanted != static_cast<double>(rank))
    fail("the adapter's '{}' has rank {}, but r and rank_pattern in {} give it {}", name, rank,
         kAdapterConfigFile, wanted);
}

// The adapter shows the size of the parts that it changes. The others share what is left evenly.
TargetMerger::Rows TargetMerger::rows_of(const StoredRows& run, uint64_t stored_rows) const {
  if (run.parts.size() <= 1) return {0, stored_rows};
  uint64_t known = 0, unknown = 0;
  for (const std::string& part : run.parts) {
    if (outputs_.contains(part))
      known += outputs_.at(part);
    else
      ++unknown;
  }
  const uint64_t share = unknown > 0 && known < stored_rows ? (stored_rows - known) / unknown : 0;
  Rows rows{0, 0};
  for (size_t part = 0; part <= run.part; ++part) {
    const auto found = outputs_.find(run.parts[part]);
    rows = {rows.first + rows.count, found != outputs_.end() ? found->second : share};
  }
  // With several parts of unknown size, an offset is certain only if all parts are equal.
  if (known + share * unknown != stored_rows ||
      (unknown > 1 && run.part > 0 && share * run.parts.size() != stored_rows))
    fail("cannot tell which rows of '{}' are '{}'; merge this adapter with PEFT", run.tensors[0],
         run.parts[run.part]);
  return rows;
}

void TargetMerger::merge_matrix(const LoraTarget& target, LoraDelta delta) {
  const AdaptedModule& module = *target.module;
  check_rank(target, delta.a.shape()[0], 1);
  if (target.stored.size() == 1 && target.stored[0].parts.size() <= 1) {
    const std::string& name = target.stored[0].tensors[0];
    Tensor& weight = float_target(name, *module.a);
    if (const Shape shape = weight.shape(); module.convolution) {
      const Shape flat = shape_of_delta(delta);
      if (shape.size() < 3 || shape[0] != flat[0] || element_count(shape) != element_count(flat))
        refuse_misfit(target, shape);
      weight = reshape(merge_lora_weight(reshape(weight, flat), delta), shape);
      return;
    }
    delta.transposed = orientation_.is_transposed(name, module);
    weight = with_context(name, [&] { return merge_lora_weight(weight, delta); });
    return;
  }
  delta.transposed = module.embedding;
  const Shape whole = shape_of_delta(delta);
  uint64_t done = 0;
  for (const StoredRows& run : target.stored) {
    Tensor& weight = float_target(run.tensors[0], *module.a);
    if (weight.shape().size() != 2 || weight.shape()[1] != whole[1])
      refuse_misfit(target, weight.shape());
    const Rows rows = rows_of(run, weight.shape()[0]);
    if (rows.count > whole[0] - done || (delta.transposed && delta.magnitude))
      refuse_misfit(target, weight.shape());
    weight = merge_within(weight, 0, rows.first, cut_delta(delta, 0, done, rows.count));
    done += rows.count;
  }
  if (done != whole[0]) refuse_misfit(target, {done, whole[1]});
}

void TargetMerger::merge_stacks(const LoraTarget& target, const LoraDelta& delta) {
  const NamedTensor& user = *target.module->a;
  const StoredRows& first = target.stored[0];
  const Shape stored = float_target(first.tensors[0], user).shape();
  if (stored.size() != (first.per_expert ? 2 : 3) || delta.magnitude) refuse_misfit(target, stored);
  const uint64_t experts = first.per_expert ? first.tensors.size() : stored[0];
  const bool turned = !first.per_expert && is_transposed_stack(tensors_, layout_, first.tensors[0]);
  const size_t axis = turned ? 1 : 0;  // The axis of the outputs.

  // PEFT stores A as [experts * rank, inputs] and B as [outputs, rank * experts].
  Tensor a = delta.a, b = delta.b;
  if (a.shape().size() == 2) {
    check_rank(target, a.shape()[0], experts);
    const uint64_t rank = a.shape()[0] / experts;
    a = reshape(a, {experts, rank, a.shape()[1]});
    b = permute(reshape(b, {b.shape()[0], rank, experts}), {2, 0, 1});
  }
  if (a.shape()[0] != experts) refuse_misfit(target, stored);
  check_rank(target, a.shape()[1], 1);

  // The shape of one expert's stored matrix shows its orientation, unless it is square.
  const uint64_t parts = std::max<size_t>(first.parts.size(), 1);
  Shape matrix(stored.end() - 2, stored.end());
  const uint64_t length = matrix[axis] / parts;
  matrix[axis] = length * target.stored.size();
  const Shape straight{b.shape()[1], a.shape()[2]};
  bool transposed = matrix != straight;
  if (matrix[0] == matrix[1])
    transposed = turned || (target.is_parameter && !adapter_.options.knows_stack_axes);
  if (matrix != (transposed ? Shape{straight[1], straight[0]} : straight))
    refuse_misfit(target, {experts, matrix[0], matrix[1]});

  for (size_t place = 0; place < target.stored.size(); ++place) {
    const StoredRows& run = target.stored[place];
    if (run.tensors.size() != first.tensors.size()) refuse_misfit(target, stored);
    std::vector<Tensor> merged;
    for (uint64_t expert = 0; expert < experts; ++expert) {
      Tensor& weight = float_target(run.tensors[run.per_expert ? expert : 0], user);
      if (weight.shape() != stored) refuse_misfit(target, weight.shape());
      const LoraDelta own{take(a, expert), take(b, expert), delta.scale, transposed, true, {}};
      const LoraDelta piece = cut_delta(own, axis, place * length, length);
      if (run.per_expert)
        weight = merge_within(weight, axis, 0, piece);
      else
        merged.push_back(merge_within(take(weight, expert), axis, run.part * length, piece));
    }
    if (!run.per_expert) tensors_.at(run.tensors[0]) = stack(merged);
  }
}

void TargetMerger::merge(const LoraTarget& target, float scale) {
  const AdaptedModule& module = *target.module;
  const std::string& name = target.stored.empty() ? target.name : target.stored[0].tensors[0];
  const size_t axes = float_target(name, *module.a).shape().size();
  // Each library rounds these changes to the weight's dtype before it adds them.
  LoraDelta delta{
      .a = module.a->tensor,
      .b = module.b->tensor,
      .scale = scale,
      .transposed = false,
      .round_delta = module.embedding || target.is_parameter || adapter_.format->rounds_delta};
  if (module.magnitude) delta.magnitude = module.magnitude->tensor;
  if (delta.a.shape().size() == 3 || target.stored[0].per_expert ||
      (target.is_parameter && axes == 3))
    merge_stacks(target, delta);
  else
    merge_matrix(target, delta);

  if (!module.bias) return;
  const std::string bias_name = std::string(module_of(name)) + ".bias";
  Tensor& bias = float_target(bias_name, *module.bias);
  if (bias.shape() != module.bias->tensor.shape())
    fail("'{}' is {}, but the adapter's '{}' is {}", bias_name, shape_text(bias.shape()),
         module.bias->name, shape_text(module.bias->tensor.shape()));
  bias = merge_lora_bias(bias, module.bias->tensor, scale);
}

}  // namespace graftfs
