#include "overlay/model/quant/settings.h"

#include <initializer_list>

#include "base/error.h"

namespace graftfs {
namespace {

constexpr size_t kMaxConfigGroups = 1000;

std::string key_from(const Json& settings, std::initializer_list<std::string_view> paths) {
  std::string key;
  for (const std::string_view path : paths)
    if (const Json& value = value_at(settings, path); !value.is_null())
      key += fmt::format("{}{}={}", key.empty() ? "" : " ", path, value.dump());
  return key;
}

// An override inherits nothing from the top level.
SettingsPtr read_mlx_settings(const Json& given) {
  Json json = Json::object();
  for (const char* key : {"group_size", "bits", "mode", "global_scale"})
    if (given.contains(key)) json[key] = given[key];
  if (!json.contains("mode")) json["mode"] = "affine";
  // mlx_lm.convert writes null for its default in a model of mixed bits.
  if (json["mode"] == "affine" && given.contains("group_size") && json["group_size"].is_null())
    json["group_size"] = 64;
  return settings_from(std::move(json), {"group_size", "bits", "mode", "global_scale"});
}

SettingsPtr read_modelopt_layer(const Json& given) { return settings_from(given, {"quant_algo"}); }

SettingsPtr read_group_settings(Json group, const Json& config) {
  group.erase("targets");
  if (text_at(group, "format").empty() && text_at(config, "format") != "mixed-precision")
    group["format"] = value_at(config, "format");
  return settings_from(
      std::move(group),
      {"format", "weights.num_bits", "weights.type", "weights.strategy", "weights.group_size",
       "weights.block_structure", "weights.symmetric", "input_activations.num_bits",
       "input_activations.type", "input_activations.strategy", "input_activations.dynamic"});
}

// Reads the config of a method that has one setting for the whole model.
SettingsPtr read_model_settings(const Json& config) {
  Json json = Json::object();
  const std::initializer_list<std::string_view> keys{
      "weight_block_size", "activation_scheme", "bits", "group_size", "sym",
      "desc_act",          "load_in_8bit"};
  for (const std::string_view key : keys) json[std::string(key)] = value_at(config, key);
  return settings_from(std::move(json), keys);
}

}  // namespace

SettingsPtr settings_from(Json json, std::initializer_list<std::string_view> paths) {
  std::string key = key_from(json, paths);
  return std::make_shared<const QuantSettings>(QuantSettings{std::move(json), std::move(key)});
}

const Json& modelopt_settings(const Declaration& declaration) {
  const std::vector<const Json*> places = declaration.places();
  for (auto place = places.rbegin(); place != places.rend(); ++place)
    if (const Json& nested = value_at(**place, "quantization"); nested.is_object()) return nested;
  return places.empty() ? declaration.config : *places.front();
}

SettingsIndex::SettingsIndex(const Declaration& declaration) {
  if (declaration.method == QuantMethod::CompressedTensors) {
    read_groups(declaration.config);
  } else if (declaration.method == QuantMethod::Mlx) {
    default_ = read_mlx_settings(declaration.config);
    read_overrides(declaration.config, read_mlx_settings);
  } else if (declaration.method == QuantMethod::ModelOpt) {
    const Json& settings = modelopt_settings(declaration);
    default_ = read_modelopt_layer({{"quant_algo", value_at(settings, "quant_algo")}});
    read_overrides(value_at(settings, "quantized_layers"), read_modelopt_layer);
  } else if (declaration.layout != ColumnLayout::None) {
    default_ = default_column_settings(declaration);
    overrides_.emplace(declaration);
  } else {
    default_ = read_model_settings(declaration.config);
  }
}

void SettingsIndex::read_groups(const Json& config) {
  const Json& groups = value_at(config, "config_groups");
  if (!groups.is_object()) return;
  if (groups.size() > kMaxConfigGroups)
    fail("{}: {} config groups are over the limit of {}", kConfigFile, groups.size(),
         kMaxConfigGroups);
  for (const auto& [name, group] : groups.get_ref<const Json::object_t&>()) {
    if (!value_at(group, "weights").is_object()) continue;
    const std::vector<std::string> targets = texts_in(value_at(group, "targets"));
    const SettingsPtr settings = read_group_settings(group, config);
    groups_.push_back({name, settings, targets, {targets, ModuleRules::Style::Strict}});
    for (const std::string& target : targets) by_name_[target] = settings;
    if (groups_.back().takes_the_rest()) default_ = settings;
  }
}

void SettingsIndex::read_overrides(const Json& overrides, SettingsPtr (*read)(const Json&)) {
  if (!overrides.is_object()) return;
  std::map<std::string, SettingsPtr> shared;
  for (const auto& [module, given] : overrides.get_ref<const Json::object_t&>()) {
    if (!given.is_object()) continue;
    SettingsPtr& settings = shared[given.dump()];
    if (!settings) settings = read(given);
    by_name_[module] = settings;
  }
}

SettingsPtr SettingsIndex::find_by_name(std::string_view module) const {
  if (const auto named = by_name_.find(module); named != by_name_.end()) return named->second;
  for (const ConfigGroup& group : groups_)
    if (group.rules.covers(module)) return group.settings;
  return nullptr;
}

SettingsPtr SettingsIndex::find(std::string_view module) const {
  if (const ModuleOverrides::Rule* rule = overrides_ ? overrides_->find(module) : nullptr)
    return rule->settings;
  const SettingsPtr named = find_by_name(module);
  return named ? named : default_;
}

}  // namespace graftfs
