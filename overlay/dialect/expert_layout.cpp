#include <algorithm>
#include <map>
#include <set>

#include "base/error.h"
#include "overlay/dialect/transformers.h"
#include "overlay/model/layout/experts.h"
#include "overlay/model/quant/format.h"
#include "overlay/model/quant/reshape_weights.h"
#include "overlay/tensor/reshape.h"

namespace graftfs {
namespace {

class ExpertMover {
 public:
  ExpertMover(Tensors& tensors, const ModelLayout& layout, std::vector<std::string> chosen,
              SchemeFamily family)
      : tensors_(tensors),
        layout_(layout),
        chosen_(std::move(chosen)),
        for_mlx_(family == SchemeFamily::Mlx) {}

  MovedExperts run(Diagnostics& diagnostics) {
    std::set<std::string> holders;
    auto entry = tensors_.end();
    for (const std::string& name : chosen_) {
      entry = find_after(tensors_, entry, name);
      if (const std::string_view holder = holder_to_move(name, entry->second); !holder.empty())
        holders.emplace(holder);
    }
    for (const std::string& holder : holders) move(holder);
    std::erase_if(chosen_, [&](const std::string& name) { return moved_.contains(name); });
    outcome_.chosen.swap(chosen_);
    std::ranges::move(chosen_, std::back_inserter(outcome_.chosen));
    if (!std::ranges::is_sorted(outcome_.chosen)) std::ranges::sort(outcome_.chosen);
    if (parted_ != 0)
      diagnostics.report(code::kStepNote, "{} of experts became {}", count_of(parted_, "stack"),
                         for_mlx_ ? "switch_mlp projections" : "one weight for each expert");
    if (outcome_.stacked != 0)
      diagnostics.report(code::kStepNote, "the experts became {}",
                         count_of(outcome_.stacked, "stack"));
    if (outcome_.chosen.empty()) fail("the stacks of experts are empty");
    return std::move(outcome_);
  }

 private:
  bool is_stack_to_part(const std::string& name, const Tensor& tensor) const {
    if (tensor.is_absent() || (tensor.quantized() != nullptr && !is_chosen(name)) ||
        !is_stacked_experts(layout_, name, tensor))
      return false;
    return !for_mlx_ || !name.ends_with(".weight") ||
           layout_.family().mlx_parts.contains(leaf_of(module_of(name)));
  }

  std::string_view holder_to_move(const std::string& name, const Tensor& tensor) const {
    if (is_stack_to_part(name, tensor)) return parent_of(module_of(name));
    if (!for_mlx_ || !(layout_.has(Trait::MlxNeedsStacks) || layout_.loader() == Loader::MlxLm))
      return {};
    const auto expert = cut_at_expert(name);
    return expert ? parent_of(expert->prefix) : std::string_view();
  }

  bool is_chosen(const std::string& name) const {
    return std::ranges::binary_search(chosen_, name);
  }

  void put(std::string name, Tensor tensor, bool chosen) {
    if (chosen) outcome_.chosen.push_back(name);
    results_.push_back({std::move(name), std::move(tensor)});
  }

  // Unchosen experts move too, since loaders detect a layer's layout from one of its tensors.
  void move(const std::string& holder) {
    const std::string lead = holder + ".";
    std::map<std::string_view, std::map<uint64_t, const Tensors::value_type*>> by_expert;
    std::vector<std::string> gone;
    for (auto entry = tensors_.lower_bound(lead);
         entry != tensors_.end() && entry->first.starts_with(lead); ++entry) {
      const auto& [name, tensor] = *entry;
      if (const auto expert = cut_at_expert(name); expert && for_mlx_)
        by_expert[expert->rest.substr(1)][expert->number] = &*entry;
      else if (is_stack_to_part(name, tensor) || name.ends_with("_proj_bias"))
        with_context(name, [&] { part(holder, entry->first, entry->second); });
      else
        continue;
      gone.push_back(name);
    }
    for (const auto& [rest, members] : by_expert) join(holder, rest, members);
    for (std::string& name : gone) {
      tensors_.erase(name);
      moved_.insert(std::move(name));
    }
    add_weights(tensors_, std::exchange(results_, {}));
  }

  // Cuts one of `count` fused projections out of `whole`, whose `axis` runs along the outputs.
  Tensor projection(const Tensor& whole, size_t axis, uint64_t place, uint64_t count) const {
    const Shape& shape = whole.shape();
    if (shape[axis] % count != 0)
      fail(step_key("skip"),
           "{} has an odd number of rows, so it cannot be split into gate and up; `skip` it",
           shape_text(shape));
    if (layout_.has(Trait::InterleavesExperts)) return take_alternate(whole, axis, place, count);
    const uint64_t rows = shape[axis] / count;
    return cut_weight(whole, axis, place * rows, rows);
  }

  void part(const std::string& holder, const std::string& name, const Tensor& stack) {
    const bool is_bias = name.ends_with("_bias");
    const std::string_view stem =
        is_bias ? std::string_view(name).substr(0, name.rfind('_')) : name;
    const char* suffix = is_bias ? ".bias" : ".weight";
    const std::vector<std::string> parts =
        for_mlx_ ? layout_.names().mlx_projections(stem) : layout_.names().projections(stem);
    // `repack` has turned the stacks that are quantized already.
    const bool turned = !is_bias && is_plain(stack) && is_transposed_stack(tensors_, layout_, name);
    parted_ += is_bias ? 0 : 1;
    outcome_.transposed += turned ? 1 : 0;
    if (stack.shape().size() < 2) fail("{} is not a stack of experts", shape_text(stack.shape()));
    if (for_mlx_) {
      const Tensor whole = turned ? permute(stack, {0, 2, 1}) : stack;
      for (size_t place = 0; place < parts.size(); ++place)
        put(std::string(module_of(layout_.names().mlx_stack(holder, parts[place]))) + suffix,
            projection(whole, 1, place, parts.size()), is_chosen(name));
      return;
    }
    const uint64_t experts = stack.shape()[0];
    if (experts > kMaxTensors / parts.size())
      fail("{} experts are over the limit of {} tensors", experts, kMaxTensors);
    for (uint64_t expert = 0; expert < experts; ++expert) {
      const Tensor whole =
          turned ? permute(take_weight(stack, expert), {1, 0}) : take_weight(stack, expert);
      for (size_t place = 0; place < parts.size(); ++place)
        put(fmt::format("{}.{}.{}{}", holder, expert, parts[place], suffix),
            projection(whole, 0, place, parts.size()), is_chosen(name));
    }
  }

  void join(const std::string& holder, std::string_view rest,
            const std::map<uint64_t, const Tensors::value_type*>& members) {
    const std::string& first = members.begin()->second->first;
    std::vector<Tensor> parts;
    for (const auto& [number, entry] : members) {
      if (number != parts.size())
        fail("{} has no expert {}; renumber them with `rename`", holder, parts.size());
      if (is_chosen(entry->first) != is_chosen(first))
        fail("MLX stacks {} with {}, so they need one scheme; quantize both or neither",
             entry->first, first);
      parts.push_back(entry->second);
    }
    const std::string name = layout_.names().mlx_stack(holder, parent_of(rest));
    ++outcome_.stacked;
    put(fmt::format("{}.{}", module_of(name), leaf_of(rest)),
        with_context(first, [&] { return stack_weights(parts); }), is_chosen(first));
  }

  Tensors& tensors_;
  const ModelLayout& layout_;
  std::vector<std::string> chosen_;
  bool for_mlx_;
  MovedExperts outcome_;
  uint64_t parted_ = 0;
  std::vector<NamedTensor> results_;
  std::set<std::string> moved_;
};

}  // namespace

bool can_lay_out(const ModelLayout& layout, std::string_view name, SchemeFamily family) {
  if (family == SchemeFamily::Mlx && name.ends_with(".weight"))
    return !layout.is(name, Mark::Transposed);
  return leaf_of(parent_of(module_of(name))) == "experts";
}

MovedExperts lay_out_experts(Tensors& tensors, const ModelLayout& layout, Names chosen,
                             SchemeFamily family, Diagnostics& diagnostics) {
  return ExpertMover(tensors, layout, std::move(chosen), family).run(diagnostics);
}

}  // namespace graftfs
