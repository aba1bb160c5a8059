#include "overlay/model/layout/experts.h"

#include <algorithm>

#include "base/error.h"

namespace graftfs {
namespace {

// Calls `visit(path, value)` for the language model's positive numbers of a setting, at any depth.
void visit_numbers(auto& section, const ModelLayout& layout, Setting setting, const auto& visit,
                   const std::string& lead = "") {
  for (const auto& item : section.items()) {
    auto& value = item.value();
    if (value.is_object() && item.key().ends_with("_config") &&
        !contains(item.key(), "quantization") && !layout.is(item.key() + ".", Mark::Tower))
      visit_numbers(value, layout, setting, visit, lead + item.key() + ".");
    else if (value.is_number_unsigned() && value > 0 &&
             std::ranges::count(layout.keys(setting), item.key()) > 0)
      visit(lead + item.key(), value);
  }
}

// A recipe's router may have any name, so it goes with the experts of its layer.
void add_routers_of_recipe(const Tensors& tensors, const Family& overrides,
                           std::map<std::string_view, ExpertBlock>& blocks) {
  std::map<ExpertBlock*, std::vector<const Tensors::value_type*>> found;
  for (const auto& entry : tensors) {
    const auto layer = cut_at_layer(entry.first);
    if (!layer || !overrides.marks(entry.first, Mark::Router)) continue;
    const std::string_view name = entry.first;
    const std::string_view module = name.substr(0, name.size() - layer->rest.size());
    const auto block = blocks.lower_bound(module);
    // A gate of one row weighs a shared expert.
    if (block != blocks.end() && !entry.second.is_absent() && is_matrix(name, entry.second) &&
        entry.second.shape()[0] > 1 &&
        (block->first == module || block->first.starts_with(name.substr(0, module.size() + 1))))
      found[&block->second].push_back(&entry);
  }
  // It may have several matrices, or be stored transposed, so one side that fits is enough.
  for (const auto& [block, matrices] : found) {
    const auto fits = [count = block->count](const auto* matrix) {
      return std::ranges::count(matrix->second.shape(), count) > 0;
    };
    if (std::ranges::none_of(matrices, fits)) block->routers.push_back(matrices.back());
  }
}

// Whether every routing group keeps the same number of experts, and all stay in their own group.
bool keeps_groups(const std::vector<uint64_t>& kept, uint64_t old_count, uint64_t groups) {
  if (kept.size() % groups != 0 || kept.size() < 2 * groups || old_count % groups != 0)
    return false;
  for (size_t place = 0; place < kept.size(); ++place)
    if (kept[place] / (old_count / groups) != place / (kept.size() / groups)) return false;
  return true;
}

}  // namespace

std::optional<NumberedName> cut_at_expert(std::string_view name) {
  for (const std::string_view lead : {kExpertsWord, std::string_view(".experts.expert_")}) {
    const size_t found = name.find(lead);
    if (found == std::string_view::npos) return std::nullopt;
    const size_t start = found + lead.size(), end = name.find('.', start);
    if (const auto number = parse_unsigned(name.substr(start, end - start));
        number && end != std::string_view::npos)
      return NumberedName{name.substr(0, start), *number, name.substr(end)};
  }
  return std::nullopt;
}

bool is_stacked_experts(const ModelLayout& layout, std::string_view name, const Tensor& tensor) {
  return tensor.shape().size() == 3 && !contains_any(name, {"conv", "lora"}) &&
         layout.is(name, Mark::StackedExperts);
}

// The shapes of gate_up_proj and down_proj decide. A lone stack goes by its hidden-size axis.
bool is_transposed_stack(const Tensors& tensors, const ModelLayout& layout,
                         const std::string& name) {
  const std::string_view module = module_of(name), leaf = leaf_of(module);
  const bool down = leaf == "down_proj", marked = layout.is(name, Mark::Transposed);
  if (!down && leaf != "gate_up_proj") return marked;
  const Shape& shape = tensors.at(name).shape();
  const auto partner =
      tensors.find(fmt::format("{}.{}{}", parent_of(module), down ? "gate_up_proj" : "down_proj",
                               name.substr(module.size())));
  if (partner == tensors.end() || partner->second.is_absent() ||
      partner->second.shape().size() != 3) {
    const auto hidden = layout.count(Setting::HiddenSize);
    return shape[1] == shape[2] || !hidden ? marked : *hidden == shape[down ? 2 : 1];
  }
  const Shape& gate_up = down ? partner->second.shape() : shape;
  const Shape& output = down ? shape : partner->second.shape();
  return gate_up[1] == output[2] && gate_up[2] == 2 * output[1];
}

std::map<std::string_view, ExpertBlock> expert_blocks(const Tensors& tensors,
                                                      const ModelLayout& layout) {
  std::map<std::string_view, ExpertBlock> blocks;
  auto last = blocks.end();
  const bool has_blocks = layout.family().has(Mark::ExpertBlocks);
  for (const auto& [name, tensor] : tensors) {
    uint64_t count = 0;
    if (const auto expert = cut_at_expert(name))
      count = expert->number + 1;
    else if (!tensor.is_absent() && is_stacked_experts(layout, name, tensor))
      count = tensor.shape().front();
    if (count == 0 && !(has_blocks && layout.is(name, Mark::ExpertBlocks))) continue;
    std::string_view module = std::string_view(name).substr(0, name.find(kExpertsWord));
    if (module == name) {
      module = parent_of(module_of(name));
      if (NameMap::is_mlx_stack(name)) module = parent_of(module);
    }
    if (last == blocks.end() || last->first != module) last = blocks.try_emplace(module).first;
    uint64_t& known = last->second.count;
    known = std::max(known, count);
  }
  for (auto& [module, block] : blocks)
    for (const std::string& router : layout.family().routers)
      if (const auto found = tensors.find(fmt::format("{}.{}.weight", module, router));
          found != tensors.end() && layout.is(found->first, Mark::Router))
        block.routers.push_back(&*found);
  // Experts whose rows lie in one matrix can be counted only by their router.
  for (auto& [module, block] : blocks)
    for (const auto* router : block.routers)
      if (block.count == 0 && !router->second.is_absent() &&
          is_matrix(router->first, router->second))
        block.count = router->second.shape()[0];
  std::erase_if(blocks, [](const auto& entry) { return entry.second.count == 0; });
  if (layout.overrides() != nullptr) add_routers_of_recipe(tensors, *layout.overrides(), blocks);
  return blocks;
}

std::vector<Declared> declared_experts(const ModelLayout& layout) {
  std::vector<Declared> counts;
  visit_numbers(layout.config(), layout, Setting::Experts,
                [&](const std::string& key, const Json& value) {
                  counts.push_back({"", key, &value});
                });
  return counts;
}

void prune_expert_settings(Json& config, const ModelLayout& layout, uint64_t old_count,
                           const std::vector<std::vector<uint64_t>>& kept,
                           Diagnostics& diagnostics) {
  const uint64_t count = kept.front().size();
  if (count == 1 && layout.has(Trait::OneExpertIsDense))
    fail("loaders build a plain MLP for one expert of this family, so keep at least two");
  const auto each = [&](Setting setting, const auto& visit) {
    visit_numbers(config, layout, setting, visit);
  };
  each(Setting::Experts, [&](const std::string&, Json& value) {
    if (value == old_count) value = count;
  });
  uint64_t chosen = 1, groups = 1, chosen_groups = 1;
  each(Setting::ChosenExperts, [&](const std::string& key, const Json& value) {
    if (value.get_to(chosen) > count)
      fail("the config has {} = {}, so that many must stay; lower it first with `config`", key,
           chosen);
  });
  each(Setting::ExpertGroups, [&](const std::string&, const Json& value) { groups = value; });
  each(Setting::ChosenGroups,
       [&](const std::string&, const Json& value) { chosen_groups = value; });
  if (groups == 1 ||
      (count / groups * chosen_groups >= chosen && std::ranges::all_of(kept, [&](const auto& list) {
         return keeps_groups(list, old_count, groups);
       })))
    return;
  for (const Setting setting : {Setting::ExpertGroups, Setting::ChosenGroups})
    each(setting, [](const std::string&, Json& value) { value = 1; });
  diagnostics.report(code::kExpertGroups,
                     "the experts that stay do not fill the router's {} groups evenly, so it now "
                     "chooses among all of them",
                     groups);
}

}  // namespace graftfs
