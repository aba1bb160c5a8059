#include <algorithm>
#include <map>
#include <set>

#include "overlay/model/layout/experts.h"
#include "overlay/model/layout/model_layout.h"
#include "overlay/model/quant/reshape_weights.h"
#include "overlay/recipe/keys.h"
#include "overlay/recipe/selection.h"

namespace graftfs {
namespace {

using ExpertList = std::vector<uint64_t>;

// The `keep` of the step: one list, or one for each layer.
class KeptExperts {
 public:
  KeptExperts(const Node& keep, uint64_t count) : keep_(keep), count_(count) {
    if (!keep.is_map()) {
      add_list(keep);
      return;
    }
    for (const auto& [layers, list] : keep.entries()) {
      add_list(list);
      std::vector<std::string> keys{layers.text()};
      if (keys[0] != "mtp") {
        keys.clear();
        for (const uint64_t layer : numbers_of(layers, 0, "layer"))
          keys.push_back(std::to_string(layer));
      }
      for (const std::string& key : keys)
        if (!by_layer_.emplace(key, lists_.size() - 1).second)
          layers.refuse("layer {} has two lists", key);
    }
    if (lists_.empty()) keep.refuse("`keep` names no expert");
  }

  const std::vector<ExpertList>& lists() const { return lists_; }

  const ExpertList& for_tensor(std::string_view name, const Architecture& architecture) {
    if (!keep_.is_map()) return lists_.front();
    const auto layer = cut_at_layer(name);
    const std::string key =
        !layer || architecture.is(name, Mark::Mtp) ? "mtp" : std::to_string(layer->number);
    const auto found = by_layer_.find(key);
    if (found == by_layer_.end())
      keep_.refuse("`keep` has no list for '{}', which {} needs; every layer must keep as many",
                   key, name);
    used_.insert(key);
    return lists_[found->second];
  }

  void refuse_unused() const {
    for (const auto& [key, list] : by_layer_)
      if (!used_.contains(key)) keep_.refuse("`keep` lists layer {}, which has no experts", key);
  }

 private:
  void add_list(const Node& node) {
    const ExpertList& list = lists_.emplace_back(numbers_of(node, count_, "expert"));
    if (std::ranges::max(list) >= count_)
      node.refuse("there is no expert {}; they run from 0 to {}", std::ranges::max(list),
                  count_ - 1);
    if (std::set(list.begin(), list.end()).size() != list.size())
      node.refuse("an expert is listed twice");
    if (list.size() != lists_.front().size())
      node.refuse("this list has {} and the first has {}, but a config has one count",
                  count_of(list.size(), "expert"), lists_.front().size());
  }

  const Node& keep_;
  uint64_t count_;
  std::vector<ExpertList> lists_;
  std::map<std::string, size_t> by_layer_;
  std::set<std::string> used_;
};

uint64_t stored_expert_count(const Tensors& tensors, const Architecture& architecture) {
  uint64_t count = 0;
  for (const auto& [name, tensor] : tensors) {
    if (const auto expert = cut_at_expert(name))
      count = std::max(count, expert->number + 1);
    else if (!tensor.is_absent() && is_stacked_experts(architecture, name, tensor))
      count = std::max(count, tensor.shape().front());
  }
  return count;
}

// The tensor without the places of the other experts. Null if it has no place for each.
std::optional<Tensor> pruned_tensor(const std::string& name, const Tensor& tensor, uint64_t count,
                                    const Architecture& architecture, KeptExperts& kept) {
  if (architecture.is(name, Mark::ExpertNumbers))
    fail("its values are the numbers of experts, which cannot follow");
  const bool columns = architecture.is(name, Mark::ByExpertColumns);
  const bool blocks = architecture.is(name, Mark::ExpertBlocks);
  const bool certain = columns || blocks || architecture.is(name, Mark::ByExpertAndMore);
  if (!certain && !architecture.is(name, Mark::ByExpert)) return std::nullopt;
  const Shape& shape = tensor.shape();
  const size_t axis = columns ? shape.size() - 1 : 0;
  const uint64_t side = shape.empty() ? 0 : shape[axis];
  if (!certain && side != count && !is_stacked_experts(architecture, name, tensor))
    return std::nullopt;
  if (side < count || (!certain && side != count) || (blocks && side % count != 0))
    fail("its shape {} does not fit {}", shape_text(shape), count_of(count, "expert"));
  return pick_blocks(tensor, axis, count, blocks ? side / count : 1,
                     kept.for_tensor(name, architecture));
}

Checkpoint apply_experts(Checkpoint model, const Node& arguments, StepContext& context) {
  Json config = model.read_json();
  const Architecture architecture(model);
  const uint64_t stored = stored_expert_count(model.tensors, architecture);
  const uint64_t count = declared_expert_count(config).value_or(stored);
  if (count == 0 && context.optional) return model;
  if (count == 0) fail("the model has no routed experts");
  if (!config.empty() && !declared_expert_count(config))
    fail("{} does not count the experts; set num_experts, or the model's own key, first",
         kConfigFile);

  KeptExperts kept(arguments.at("keep"), count);
  Tensors result;
  for (const auto& entry : model.tensors) {
    const std::string& name = entry.first;
    const auto expert = cut_at_expert(name);
    if (architecture.is(name, Mark::Tower)) {
      add_tensor(result, name, entry.second);
    } else if (expert) {
      if (expert->number >= count)
        fail("{} lies past the config's count of {}", name, count_of(count, "expert"));
      const ExpertList& list = kept.for_tensor(name, architecture);
      if (const auto place = std::ranges::find(list, expert->number); place != list.end())
        add_tensor(result,
                   fmt::format("{}{}{}", expert->prefix, place - list.begin(), expert->rest),
                   entry.second);
    } else {
      const auto pruned = with_context(
          name, [&] { return pruned_tensor(name, entry.second, count, architecture, kept); });
      add_tensor(result, name, pruned.value_or(entry.second));
    }
  }
  kept.refuse_unused();
  if (stored == 0 && result == model.tensors && kept.lists().front().size() != count)
    fail("no tensor holds experts; name them with `architecture: {{by_expert: PATTERN}}`");
  model.tensors = std::move(result);

  if (const auto warning = prune_expert_settings(config, count, kept.lists()))
    context.advise(arguments, *warning);
  if (!config.empty()) model.write_json(config);
  if (const auto guess = architecture.guess(
          "only experts and routers with the usual names have a row for each expert"))
    context.advise(arguments, *guess);
  context.note(fmt::format("{} from {}", count_of(kept.lists().front().size(), "expert"), count));
  return model;
}

}  // namespace

Step experts_step() {
  return {
      "experts",
      "Keeps some of the routed experts",
      "{keep: [0, 2, 5]}",
      Step::Form::Keys,
      {{"keep", Takes::Any, kRequired, "the experts to keep, or a map from layers to such lists"}},
      apply_experts};
}

}  // namespace graftfs
