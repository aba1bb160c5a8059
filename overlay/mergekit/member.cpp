#include "overlay/mergekit/member.h"

#include <algorithm>
#include <set>

#include "overlay/model/layout/stacks.h"
#include "overlay/model/lora/adapter_formats.h"
#include "overlay/model/names.h"
#include "overlay/model/quant/forms.h"
#include "overlay/model/quant/stored_weights.h"
#include "overlay/source/file_names.h"
#include "overlay/steps/step.h"

namespace graftfs {
namespace {

Checkpoint load_member(const ModelReference& reference, StepContext& context) {
  Checkpoint model = context.load(reference.source, {});
  for (const auto& [name, tensor] : model.tensors) refuse_undecodable(name, tensor);
  refuse_unknown_quantization(model);
  const auto is_quantized = [](const auto& entry) { return format_of(entry.second) != nullptr; };
  if (std::ranges::any_of(model.tensors, is_quantized) ||
      find_setting(model.try_read_json(), "quantization_config") != nullptr)
    reference.source.refuse(
        "{} is quantized; merge the unquantized model or a view that has the step `dequantize`, "
        "or reorder its layers with the step `layers`",
        reference.label);
  if (reference.adapter) {
    model = with_context(reference.label, [&] {
      return apply_step("lora", {{"from", *reference.adapter}}, std::move(model), context);
    });
  }
  if (reference.architecture) {
    Json config = model.read_json();
    config["architectures"] = Json::array({*reference.architecture});
    model.write_json(config);
  }
  return model;
}

}  // namespace

Member::Member(const ModelReference& given, StepContext& context)
    : Partner(given.label, load_member(given, context)), reference(given) {}

uint64_t Member::layer_count(std::string_view prefix) const {
  // Rename rules match whole tensor names, so a stack is looked up by a made-up tensor's name.
  const auto usual = [&](std::string_view stack) {
    return layout.names().canonical(std::string(stack) + ".0.x.weight");
  };
  if (layer_counts_.empty()) {
    for (const auto& [name, tensor] : model.tensors)
      if (const auto cut = cut_at_layer(name)) {
        uint64_t& count = layer_counts_[std::string(cut->prefix)];
        count = std::max(count, cut->number + 1);
      }
    if (const auto decoder = find_layer_stack(model.tensors, layout, std::nullopt))
      for (const std::string& own : decoder->prefixes)
        layer_counts_[own] =
            std::min(layer_counts_[own], decoder->declared_count.value_or(UINT64_MAX));
    for (const auto& [own, count] : decltype(layer_counts_)(layer_counts_))
      layer_counts_[usual(own)] = count;
  }
  auto found = layer_counts_.find(prefix);
  if (found == layer_counts_.end()) found = layer_counts_.find(usual(prefix));
  return found != layer_counts_.end() ? found->second : 0;
}

bool Member::is_adapter() const { return is_configured_adapter(model); }

void Member::check_fit(const Member& lead, StepContext& context) const {
  const Node& where = reference.source;
  const std::string &own = reference.label, &other = lead.reference.label;
  if (has_other_type(lead.layout) && !reference.architecture && !lead.reference.architecture)
    where.refuse(
        "{} has the model_type {} and {} has {}; if they do compute alike, write this model as "
        "model: {{model: ..., override_architecture: CLASS}}",
        own, layout.config().at("model_type").dump(), other,
        lead.layout.config().at("model_type").dump());

  std::set<std::string> kinds;
  for (const auto& [name, tensor] : lead.model.tensors) kinds.insert(without_numbers(name));
  for (const auto& [name, tensor] : model.tensors) {
    if (!kinds.insert(without_numbers(name)).second || lead.find(name) != nullptr) continue;
    if (!may_be_missing(layout, name))
      where.refuse(
          "{} has the tensor '{}', which {} lacks; `rename`, `stack` or `strip` it in a "
          "view, and merge view:NAME",
          own, name, other);
    context.leave_alone(name, fmt::format("{} has no such tensor, so it is left out", other));
  }

  compare_config(lead.layout, other, where.place(), context);
  report_other_weights(lead.model, "", context);
}

void Member::check_layers_are_whole(const std::unordered_set<const Tensor*>& used,
                                    const Member& lead) const {
  std::set<std::string_view> layers;
  const auto layer_of = [](std::string_view name) {
    const auto cut = cut_at_layer(name);
    return cut ? name.substr(0, name.size() - cut->rest.size()) : "";
  };
  for (const auto& [name, tensor] : model.tensors)
    if (used.contains(&tensor)) layers.insert(layer_of(name));
  layers.erase("");
  for (const auto& [name, tensor] : model.tensors)
    if (!used.contains(&tensor) && layers.contains(layer_of(name)) &&
        !may_be_missing(layout, name) && !layout.is(name, Mark::FirstLayerOnly))
      reference.source.refuse(
          "{} has the tensor '{}', which that layer of {} lacks; `strip` it in a view, or name "
          "this model as base_model",
          reference.label, name, lead.reference.label);
}

}  // namespace graftfs
