#include <algorithm>
#include <map>
#include <set>

#include "overlay/model/layout/experts.h"
#include "overlay/model/quant/reshape_weights.h"
#include "overlay/steps/step.h"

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

  const ExpertList& for_tensor(std::string_view name, const ModelLayout& layout) {
    if (!keep_.is_map()) return lists_.front();
    const auto layer = cut_at_layer(name);
    const std::string key =
        !layer || layout.is(name, Mark::Mtp) ? "mtp" : std::to_string(layer->number);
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

// Cuts the dropped experts out of a tensor. Returns null if the tensor is not indexed by expert.
std::optional<Tensor> pruned_tensor(const std::string& name, const Tensor& tensor, uint64_t count,
                                    const ModelLayout& layout, KeptExperts& kept) {
  if (layout.is(name, Mark::ExpertNumbers))
    fail("its values are the numbers of experts, which cannot follow");
  const bool columns = layout.is(name, Mark::ByExpertColumns);
  const bool blocks = layout.is(name, Mark::ExpertBlocks);
  const bool certain = columns || blocks || layout.is(name, Mark::ByExpertAndMore);
  if (!certain && !layout.is(name, Mark::ByExpert)) return std::nullopt;
  const Shape& shape = tensor.shape();
  const size_t axis = columns ? shape.size() - 1 : 0;
  const uint64_t side = shape.empty() ? 0 : shape[axis];
  if (!certain && side != count && !is_stacked_experts(layout, name, tensor)) return std::nullopt;
  if (side < count || (!certain && side != count) || (blocks && side % count != 0))
    fail("its shape {} does not fit {}", shape_text(shape), count_of(count, "expert"));
  return pick_blocks(tensor, axis, count, blocks ? side / count : 1, kept.for_tensor(name, layout));
}

// If no matrix but the experts' own has changed, the router has a name that graftfs does not know.
void refuse_unpruned_router(const Tensors& before, const Tensors& after, uint64_t count,
                            const ModelLayout& layout) {
  std::string_view suspect;
  for (const auto& [name, tensor] : before) {
    if (is_routed_expert(name) || tensor.is_absent() || tensor.shape().size() != 2) continue;
    if (tensor != after.at(name) || layout.is(name, Mark::Router)) return;
    if (suspect.empty() && cut_at_layer(name) && !layout.is(name, Mark::Tower) &&
        std::ranges::count(tensor.shape(), count) > 0)
      suspect = name;
  }
  if (!suspect.empty())
    fail(view_key("architecture"),
         "found no router, though {} may be one; name it with `architecture: {{router: PATTERN}}`",
         suspect);
}

Checkpoint apply_experts(Checkpoint model, const Node& arguments, StepContext& context) {
  Json config = model.read_json();
  const ModelLayout layout(model);
  uint64_t stored = 0;
  for (const auto& [module, block] : expert_blocks(model.tensors, layout))
    stored = std::max(stored, block.count);
  const std::vector<Declared> declared = declared_experts(layout);
  const uint64_t count = declared.empty() ? stored : declared.front().value->get<uint64_t>();
  if (count == 0 && context.optional) return model;
  if (count == 0) fail("the model has no routed experts");
  if (!config.empty() && declared.empty())
    fail("{} does not count the experts; set {}, or the model's own key, first", kConfigFile,
         layout.keys(Setting::Experts).front());

  KeptExperts kept(arguments.at("keep"), count);
  Tensors result;
  for (const auto& entry : model.tensors) {
    const std::string& name = entry.first;
    const auto expert = cut_at_expert(name);
    if (layout.is(name, Mark::Tower)) {
      add_tensor(result, name, entry.second);
    } else if (expert) {
      if (expert->number >= count)
        fail("{} lies past the config's count of {}", name, count_of(count, "expert"));
      const ExpertList& list = kept.for_tensor(name, layout);
      if (const auto place = std::ranges::find(list, expert->number); place != list.end())
        add_tensor(result,
                   fmt::format("{}{}{}", expert->prefix, place - list.begin(), expert->rest),
                   entry.second);
    } else {
      const auto pruned = with_context(
          name, [&] { return pruned_tensor(name, entry.second, count, layout, kept); });
      add_tensor(result, name, pruned.value_or(entry.second));
    }
  }
  kept.refuse_unused();
  if (stored == 0 && result == model.tensors && kept.lists().front().size() != count)
    fail(view_key("architecture"),
         "no tensor holds experts; name them with `architecture: {{by_expert: PATTERN}}`");
  refuse_unpruned_router(model.tensors, result, count, layout);
  model.tensors = std::move(result);

  prune_expert_settings(config, layout, count, kept.lists(), context);
  if (!config.empty()) model.write_json(config);
  layout.report_guess("only experts and routers with the usual names have a row for each expert",
                      context);
  context.report(code::kStepNote, "{} from {}", count_of(kept.lists().front().size(), "expert"),
                 count);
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
