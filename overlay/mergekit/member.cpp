#include "overlay/mergekit/member.h"

#include <algorithm>
#include <set>

#include "overlay/model/quant/config_update.h"

namespace graftfs {
namespace {

// Settings that no shape shows, and that the weights were trained for, each with its other name.
constexpr std::pair<std::string_view, std::string_view> kTrainedSettings[] = {
    {"hidden_act", "hidden_activation"},          {"num_attention_heads", "n_head"},
    {"rope_theta", "rope_parameters.rope_theta"}, {"rope_scaling.factor", "rope_parameters.factor"},
    {"layer_types", "layers_block_type"},         {"num_experts_per_tok", "top_k_experts"}};

Checkpoint load_member(const ModelReference& reference, StepContext& context) {
  Checkpoint model = context.load(reference.source, {});
  const auto is_quantized = [](const auto& entry) { return format_of(entry.second) != nullptr; };
  if (std::ranges::any_of(model.tensors, is_quantized) ||
      find_setting(model.try_read_json(), "quantization_config") != nullptr)
    reference.source.refuse(
        "{} is quantized; merge a view of it that has the step `dequantize`, or reorder its "
        "layers with the step `layers`",
        reference.label);
  if (model.files.contains("adapter_config.json") && model.stem.starts_with("adapter"))
    reference.source.refuse("{0} is an adapter; write it as BASE+{0}", reference.label);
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

bool may_be_missing(const Architecture& architecture, std::string_view name) {
  return is_one_of(leaf_of(name), {"inv_freq", "position_ids", "masked_bias"}) ||
         name.ends_with(".attn.bias") || name.ends_with(".attention.bias") ||
         architecture.is_mtp(name);
}

Member::Member(const ModelReference& given, StepContext& context)
    : reference(given),
      model(load_member(given, context)),
      architecture(model),
      ties_(model.tensors, architecture) {}

std::string Member::usual_name(std::string_view name) const {
  const std::vector<std::string> names = architecture.memory_names(name);
  const std::string_view usual = names.size() == 1 ? names.front() : name;
  const std::string& prefix = architecture.base_prefix();
  return std::string(usual.substr(usual.starts_with(prefix) ? prefix.size() : 0));
}

std::string_view Member::own_name(std::string_view name) const {
  if (model.tensors.contains(name) || ties_.group_of(name) != nullptr) return name;
  if (by_usual_name_.empty()) {
    // Experts that are stacked on load share a name, which then stands for none of them.
    for (const auto& [own, tensor] : model.tensors)
      if (const auto [place, is_new] = by_usual_name_.emplace(usual_name(own), own); !is_new)
        place->second = {};
    for (const Ties::Group& group : ties_.groups())
      for (const std::string& own : group) by_usual_name_.emplace(usual_name(own), own);
  }
  const auto found = by_usual_name_.find(usual_name(name));
  return found != by_usual_name_.end() ? found->second : name;
}

bool Member::ties(std::string_view name) const {
  return ties_.are_on() && ties_.group_of(own_name(name)) != nullptr;
}

const Tensor* Member::find(std::string_view name) const {
  const std::string_view own = own_name(name);
  if (const auto found = model.tensors.find(own); found != model.tensors.end())
    return &found->second;
  if (!ties(name)) return nullptr;
  for (const std::string& other : *ties_.group_of(own))
    if (const auto found = model.tensors.find(other); found != model.tensors.end())
      return &found->second;
  return nullptr;
}

uint64_t Member::layer_count(std::string_view prefix) const {
  // Renames are written for whole tensors, so a stack goes by the usual name of one.
  const auto usual = [&](std::string_view stack) {
    return usual_name(std::string(stack) + ".0.x.weight");
  };
  if (layer_counts_.empty()) {
    for (const auto& [name, tensor] : model.tensors)
      if (const auto cut = cut_at_layer(name)) {
        uint64_t& count = layer_counts_[std::string(cut->prefix)];
        count = std::max(count, cut->number + 1);
      }
    if (const auto decoder = find_layer_stack(model.tensors, architecture, std::nullopt))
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

Json Member::layer_settings(std::string_view prefix, uint64_t layer) const {
  Json settings = Json::object();
  for (const auto& implied : architecture.fact("implied_lists").items())
    settings[implied.key()] = implied.value()[layer % implied.value().size()];
  const Json& config = architecture.config();
  const Json* text = find_path(config, "text_config");
  for (const auto& item : (text != nullptr ? *text : config).items())
    if (item.value().is_array() && item.value().size() == layer_count(prefix) &&
        contains(item.key(), "layer"))
      settings[item.key()] = item.value()[layer];
  return settings;
}

void Member::check_fit(const Member& lead, StepContext& context) const {
  const Node& where = reference.source;
  const std::string &own = reference.label, &other = lead.reference.label;
  const Json &config = architecture.config(), &lead_config = lead.architecture.config();
  const Json type = config.value("model_type", Json()),
             lead_type = lead_config.value("model_type", type);
  if (!type.is_null() && type != lead_type && !reference.architecture &&
      !lead.reference.architecture)
    where.refuse(
        "{} has the model_type {} and {} has {}; if they do compute alike, write this model as "
        "{{model: ..., override_architecture: CLASS}}",
        own, type.dump(), other, lead_type.dump());

  std::set<std::string> kinds;
  for (const auto& [name, tensor] : lead.model.tensors) kinds.insert(without_numbers(name));
  for (const auto& [name, tensor] : model.tensors) {
    if (!kinds.insert(without_numbers(name)).second || lead.find(name) != nullptr) continue;
    if (!may_be_missing(architecture, name))
      where.refuse(
          "{} has the tensor '{}', which {} lacks; `rename`, `stack` or `strip` it in a "
          "view, and merge view:NAME",
          own, name, other);
    context.leave_alone(name, fmt::format("{} has no such tensor, so it is left out", other));
  }

  for (const auto& [key, other_key] : kTrainedSettings) {
    const auto in = [first = key, second = other_key](const Json& settings) {
      const Json* found = find_setting(settings, first);
      return found != nullptr ? found : find_setting(settings, second);
    };
    const Json *value = in(config), *kept = in(lead_config);
    // Slices see to the kinds of layers in models of two depths.
    if (value != nullptr && kept != nullptr && value->size() == kept->size() && *value != *kept)
      context.advise(where, fmt::format("{} has another {} than {}, whose config the merge takes",
                                        own, key, other));
  }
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
        !may_be_missing(architecture, name) && !architecture.is(name, Mark::FirstLayerOnly))
      reference.source.refuse(
          "{} has the tensor '{}', which that layer of {} lacks; `strip` it in a view, or name "
          "this model as base_model",
          reference.label, name, lead.reference.label);
}

}  // namespace graftfs
