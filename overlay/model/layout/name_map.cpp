#include "overlay/model/layout/name_map.h"

#include <algorithm>

#include "base/error.h"
#include "overlay/dialect/expert_layout.h"
#include "overlay/model/layout/model_layout.h"

namespace graftfs {
namespace {

// An expert's projection, and the stack that transformers puts it in.
struct StackedPart {
  std::string_view part, stack;
  size_t place;
};

constexpr StackedPart kStackedParts[] = {{"gate_proj", "gate_up_proj", 0},
                                         {"w1", "gate_up_proj", 0},
                                         {"up_proj", "gate_up_proj", 1},
                                         {"w3", "gate_up_proj", 1},
                                         {"up_proj", "up_proj", 0},
                                         {"down_proj", "down_proj", 0},
                                         {"w2", "down_proj", 0}};

// Other classes and libraries hold the same weights under these names.
constexpr std::pair<std::string_view, std::string_view> kOtherNames[] = {
    {"language_model.model.", "model.language_model."},
    {"language_model.lm_head.", "lm_head."},
    {"model.vision_tower.vision_model.", "model.vision_tower."},
    {"model.", "model.language_model."}};

// False if one is missing.
bool put_experts_in_order(Site& site) {
  if (!site.per_expert) return true;
  std::ranges::sort(site.tensors, natural_less);
  const auto last = site.tensors.empty() ? std::nullopt : cut_at_expert(site.tensors.back());
  return last && last->number + 1 == site.tensors.size();
}

}  // namespace

SiteIndex::SiteIndex(const Tensors& tensors, std::vector<std::string> unstored,
                     const Architecture& architecture)
    : tensors_(tensors), unstored_(std::move(unstored)), architecture_(architecture) {
  for (const auto& [name, tensor] : tensors) {
    if (const auto expert = cut_at_expert(name))
      add_expert(name, *expert);
    else if (!tensor.is_absent() && is_stacked_experts(architecture, name, tensor))
      add_stack(name);
    add_renamed(name);
  }
  for (const std::string& name : unstored_) add_renamed(name);
}

void SiteIndex::add_expert(const std::string& name, const NumberedName& expert) {
  if (!name.ends_with(".weight")) return;
  const std::string_view holder = parent_of(expert.prefix), part = leaf_of(module_of(name));
  const auto put = [&](const std::string& stack, size_t place) {
    Sites& sites = sites_[stack];
    sites.resize(std::max(sites.size(), place + 1), {{}, true});
    sites[place].tensors.push_back(name);
  };
  put(mlx_stack_name(architecture_, holder, part), 0);
  for (const StackedPart& known : kStackedParts)
    if (known.part == part)
      put(architecture_.memory_names(fmt::format("{}.{}", holder, known.stack)).front(),
          known.place);
}

void SiteIndex::add_stack(const std::string& name) {
  const std::string_view holder = parent_of(module_of(name));
  std::vector<std::string> parts;
  for (const std::string& projection : mlx_projections_in(architecture_, name))
    parts.push_back(mlx_stack_name(architecture_, holder, projection));
  // Interleaved rows are no one run.
  if (parts.size() > 1 && architecture_.has("interleaves_experts")) return;
  for (size_t part = 0; part < parts.size(); ++part)
    if (!tensors_.contains(parts[part])) sites_[parts[part]] = {{{name}, false, parts, part}};
}

void SiteIndex::add_renamed(const std::string& name) {
  if (architecture_.is(name, Mark::Permuted)) return;
  const std::vector<std::string> parts = architecture_.memory_names(name);
  for (size_t part = 0; part < parts.size(); ++part)
    // The tensors that transformers joins are in the order of their names: gate before up.
    if (parts[part] != name) sites_[parts[part]].push_back({{name}, false, parts, part});
}

Sites SiteIndex::find_exactly(const std::string& name) const {
  if (const auto found = sites_.find(name); found != sites_.end()) {
    Sites sites = found->second;
    if (std::ranges::all_of(sites, put_experts_in_order)) return sites;
  }
  if (tensors_.contains(name) || std::ranges::count(unstored_, name) > 0) return {{{name}}};
  return {};
}

Sites SiteIndex::find(const std::string& name) const {
  std::vector<std::string> names{name};
  if (architecture_.is_described()) {
    // A backbone lacks the prefix, and so does an adapter that was trained on one.
    const std::string& base = architecture_.base_prefix();
    names.insert(names.end(), {architecture_.memory_names(name).front(), base + name});
    if (name.starts_with(base)) names.push_back(name.substr(base.size()));
    for (const auto& [other, usual] : kOtherNames)
      if (name.starts_with(other)) names.push_back(std::string(usual) + name.substr(other.size()));
  }
  for (const std::string& each : names)
    if (Sites sites = find_exactly(each); !sites.empty()) return sites;
  return {};
}

std::string SiteIndex::whole(const std::string& name) const {
  const Sites sites = find(name);
  const bool single = sites.size() == 1 && !sites[0].per_expert && sites[0].parts.size() <= 1;
  return single ? sites[0].tensors[0] : name;
}

}  // namespace graftfs
