#include "overlay/mergekit/places.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "overlay/model/layout/layer_settings.h"
#include "overlay/steps/step.h"

namespace graftfs {
namespace {

struct NamedModule {
  std::string_view name, synonym;
  Mark mark;
};

// mergekit names the parts of a model like this. A tensor belongs to the first whose mark it has.
constexpr NamedModule kNamedModules[] = {{"multi_modal_projector", "", Mark::MergekitProjector},
                                         {"vision_tower", "vision_model", Mark::MergekitVision},
                                         {"encoder", "", Mark::MergekitEncoder},
                                         {"shared", "", Mark::MergekitShared},
                                         {"text_decoder", "decoder", {}}};
constexpr const NamedModule &kSharedModule = kNamedModules[3], &kDecoderModule = kNamedModules[4];

// Shared tensors are the decoder's, unless the config has a module for them.
const NamedModule& named_module_of(const ModelLayout& layout, std::string_view name,
                                   bool has_shared = false) {
  return *std::ranges::find_if(kNamedModules, [&](const NamedModule& each) {
    return &each == &kDecoderModule ||
           ((&each != &kSharedModule || has_shared) && layout.is(name, each.mark));
  });
}

// Embeddings, and whatever else the input passes before the layers, come from the first slice.
bool precedes_layers(const ModelLayout& layout, std::string_view name) {
  return !layout.is_output_head(name) &&
         (layout.is_embedding(name) || layout.is(name, Mark::BeforeLayers));
}

double depth_of(uint64_t layer, uint64_t count) {
  return layer + 1 >= count ? 1 : static_cast<double>(layer) / static_cast<double>(count - 1);
}

std::string renumbered(const NumberedName& name, uint64_t number) {
  return fmt::format("{}.{}{}", name.prefix, number, name.rest);
}

}  // namespace

TensorPlaces::TensorPlaces(const MergeConfig& config, const Members& members, Checkpoint& model,
                           StepContext& context)
    : config_(config), members_(members) {
  const Tensors& tensors = members.front().model.tensors;
  for (const MergeModule& module : config.modules) {
    if (std::ranges::none_of(tensors,
                             [&](const auto& entry) { return &module_of(entry.first) == &module; }))
      module.name.refuse(
          "{} has no module '{}'; use text_decoder, vision_tower, multi_modal_projector, encoder, "
          "decoder, default, or the start of its tensors' names",
          members.front().reference.label, module.name.text());
    if (module.is_sliced) slice_stack(module, model, context);
  }
}

const MergeModule& TensorPlaces::module_of(std::string_view name) const {
  const std::vector<MergeModule>& modules = config_.modules;
  const auto listed = [&](std::string_view one, std::string_view other = "") {
    return std::ranges::find_if(modules, [&](const MergeModule& module) {
      return module.name.text() == one || (!other.empty() && module.name.text() == other);
    });
  };
  const auto rest = listed(kDefaultModule);
  if (modules.size() == 1 && rest != modules.end()) return *rest;
  for (const MergeModule& module : modules)
    if (name.starts_with(module.name.text() + ".") &&
        std::ranges::count(kNamedModules, module.name.text(), &NamedModule::name) == 0)
      return module;
  const NamedModule& named =
      named_module_of(members_.front().layout, name, listed(kSharedModule.name) != modules.end());
  if (const auto found = listed(named.name, named.synonym); found != modules.end()) return *found;
  if (rest == modules.end())
    modules.front().name.refuse("no module has the tensor '{}'; add `{}` or `default` to `modules`",
                                name, named.name);
  return *rest;
}

// Returns the prefix of the module's largest stack, or null if the module has the decoder's stack.
std::optional<std::string> TensorPlaces::stack_prefix(const MergeModule& module) const {
  const Member& lead = members_.front();
  std::map<std::string_view, size_t> sizes;
  for (const auto& [name, tensor] : lead.model.tensors)
    if (const auto cut = cut_at_layer(name); cut && &module_of(name) == &module)
      ++sizes[cut->prefix];
  if (sizes.empty()) module.name.refuse("this has no layers to slice; give it `models`");
  const auto decoder = find_layer_stack(lead.model.tensors, lead.layout, std::nullopt);
  if (decoder && sizes.contains(decoder->prefixes.front())) return std::nullopt;
  return std::string(
      std::ranges::max_element(sizes, {}, [](auto& size) { return size.second; })->first);
}

// The merged config describes the first member's layers, so this finds one of the same kind there.
uint64_t TensorPlaces::like_layer(const SliceSource& source, uint64_t layer,
                                  const std::string& prefix) const {
  if (source.model == 0) return layer;
  const Member &lead = members_.front(), &member = members_[source.model];
  const uint64_t count = lead.layer_count(prefix);
  const Json wanted = settings_of_layer(member.layout, layer, member.layer_count(prefix));
  for (uint64_t step = 0; step < count; ++step) {
    Json settings = settings_of_layer(lead.layout, (layer + step) % count, count),
         agreed = settings;
    for (const auto& item : wanted.items())
      if (agreed.contains(item.key())) agreed[item.key()] = item.value();
    if (agreed == settings) return (layer + step) % count;
  }
  source.place.refuse(
      "{}.{} of {} has {}, as no layer of {} has, whose config the merge takes; name the other "
      "as base_model",
      prefix, layer, member.reference.label, wanted.dump(), lead.reference.label);
}

void TensorPlaces::slice_stack(const MergeModule& module, Checkpoint& model, StepContext& context) {
  const Member& lead = members_.front();
  const std::optional<std::string> prefix = stack_prefix(module);
  SlicedStack& stack = stacks_[&module];
  stack.prefixes = find_layer_stack(lead.model.tensors, lead.layout, prefix)->prefixes;
  const uint64_t lead_count = lead.layer_count(stack.prefixes.front());
  std::vector<uint64_t> order;
  for (const MergeSlice& slice : module.slices) {
    for (const SliceSource& source : slice.sources) {
      const Member& member = members_[source.model];
      if (const uint64_t count = member.layer_count(stack.prefixes.front());
          slice.layers > 0 && source.first_layer + slice.layers > count)
        source.place.refuse("{} has {}, and so no {}.{}; end its layer_range at {} or before",
                            member.reference.label, count_of(count, "layer"),
                            stack.prefixes.front(), std::max(count, source.first_layer), count);
    }
    if (order.size() + slice.layers > kMaxListedNumbers || lead_count == 0)
      slice.place.refuse("slices can have from 1 to {} layers", kMaxListedNumbers);
    const auto own = std::ranges::find(slice.sources, 0, &SliceSource::model);
    const SliceSource& source = own != slice.sources.end() ? *own : slice.sources.front();
    for (uint64_t offset = 0; offset < slice.layers; ++offset) {
      stack.layers.push_back({&slice, offset});
      order.push_back(like_layer(source, source.first_layer + offset, stack.prefixes.front()));
    }
  }
  if (order.empty()) module.slices.front().place.refuse("none of these slices has a layer");
  std::vector<uint64_t> unchanged(lead_count);
  std::iota(unchanged.begin(), unchanged.end(), 0);
  if (stack.layers.front().slice != stack.layers.back().slice || order != unchanged) {
    for (const auto& [name, tensor] : model.tensors)
      if (!prefix &&
          (lead.layout.is(name, Mark::ByLayer) || lead.layout.is(name, Mark::ByLayerColumns)))
        module.name.refuse(
            "{} has a block for each layer, which slices cannot follow; merge with "
            "`models`, and then use the step `layers`",
            name);
    std::vector<std::pair<std::string, Node>> arguments{
        {"order", module.name.with_text(fmt::format("{}", fmt::join(order, ",")))}};
    if (prefix) arguments.emplace_back("prefix", module.name.with_text(*prefix));
    model = apply_step("layers", arguments, std::move(model), context);
  }
}

TensorPlace TensorPlaces::in_sliced_stack(const MergeModule& module,
                                          const NumberedName& name) const {
  const SlicedStack& stack = stacks_.at(&module);
  const bool is_trailing = name.number >= stack.layers.size();
  const auto& [slice, offset] = is_trailing ? stack.layers.back() : stack.layers[name.number];
  const bool stays_first =
      name.number == 0 && members_.front().layout.is(renumbered(name, 0), Mark::FirstLayerOnly);
  TensorPlace place{&module, slice, depth_of(offset, slice->layers)};
  for (const SliceSource& source : slice->sources) {
    // An MTP layer is numbered after the last layer of its own model.
    const uint64_t number = is_trailing
                                ? members_[source.model].layer_count(stack.prefixes.front()) +
                                      name.number - stack.layers.size()
                                : source.first_layer + offset;
    place.names.push_back(renumbered(name, stays_first ? 0 : number));
  }
  return place;
}

void TensorPlaces::check_depths(const MergeSlice& slice, const NumberedName& name) const {
  const Member& lead = members_.front();
  const std::string_view prefix = name.prefix;
  const uint64_t count = lead.layer_count(prefix);
  for (const SliceSource& source : slice.sources) {
    const Member& member = members_[source.model];
    // A stack that is missing altogether has other names, or is an MTP head.
    if (const uint64_t own = member.layer_count(prefix); own != count && own != 0)
      source.place.refuse(
          "{} has {} and {} has {}, so '{}' has no partner; choose the layers with `slices`",
          member.reference.label, count_of(own, "layer"), lead.reference.label, count,
          renumbered(name, std::min(own, count)));
  }
}

TensorPlace TensorPlaces::find(std::string_view name) const {
  const MergeModule& module = module_of(name);
  const Member& lead = members_.front();
  bool is_last = false;
  if (const auto stack = stacks_.find(&module); stack != stacks_.end()) {
    const std::vector<std::string>& prefixes = stack->second.prefixes;
    const auto layer = cut_at_number(
        name, [&](std::string_view prefix) { return std::ranges::count(prefixes, prefix) > 0; });
    if (layer) return in_sliced_stack(module, *layer);
    // A part that feeds the sliced layers comes whole from the first slice.
    const NamedModule* own = &named_module_of(lead.layout, name);
    is_last =
        (own == &kDecoderModule || own == &named_module_of(lead.layout, prefixes.front() + ".0")) &&
        !precedes_layers(lead.layout, name);
  }
  const MergeSlice& slice = is_last ? module.slices.back() : module.slices.front();
  // mergekit gives every tensor outside the layers the start of a gradient, even the head.
  TensorPlace place{&module, &slice, 0, std::vector(slice.sources.size(), std::string(name))};
  if (const auto layer = cut_at_layer(name)) {
    check_depths(slice, *layer);
    place.depth = depth_of(layer->number, lead.layer_count(layer->prefix));
  }
  return place;
}

}  // namespace graftfs
