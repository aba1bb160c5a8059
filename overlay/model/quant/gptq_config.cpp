#include "overlay/model/quant/gptq_config.h"

#include <re2/re2.h>

#include <algorithm>
#include <array>
#include <set>

#include "base/error.h"
#include "base/text.h"
#include "overlay/model/quant/settings.h"

namespace graftfs {
namespace {

struct LayoutLabel {
  QuantMethod method;
  std::string_view label;
  ColumnLayout layout;
};

// The first row of a method is its default.
constexpr std::array<LayoutLabel, 10> kLayoutLabels{{
    {QuantMethod::Gptq, "gptq", ColumnLayout::GptqLessOne},
    {QuantMethod::Gptq, "gptq_v2", ColumnLayout::Gptq},
    {QuantMethod::Awq, "gemm", ColumnLayout::Awq},
    {QuantMethod::AutoRound, "auto_round:auto_gptq", ColumnLayout::GptqLessOne},
    {QuantMethod::AutoRound, "auto_round:gptq", ColumnLayout::GptqLessOne},
    {QuantMethod::AutoRound, "auto", ColumnLayout::GptqLessOne},
    {QuantMethod::AutoRound, "auto_round", ColumnLayout::Gptq},
    {QuantMethod::AutoRound, "auto_round:gptqmodel", ColumnLayout::Gptq},
    {QuantMethod::AutoRound, "auto_round:auto_awq", ColumnLayout::Awq},
    {QuantMethod::AutoRound, "auto_round:awq", ColumnLayout::Awq},
}};

std::set<std::string> layout_labels(const Declaration& declaration) {
  std::vector<const char*> keys{"checkpoint_format", "format"};
  if (declaration.method == QuantMethod::Awq) keys.push_back("version");
  if (declaration.method == QuantMethod::AutoRound)
    keys = {declaration.setting("packing_format").is_null() ? "backend" : "packing_format"};
  std::set<std::string> labels;
  for (const Json* place : declaration.places())
    for (const char* key : keys)
      if (const Json& label = value_at(*place, key); !label.is_null())
        labels.insert(lower_case(label.is_string() ? label.get<std::string>() : label.dump()));
  return labels;
}

// Returns a setting under which the codes are not plain integers of the weight, or "".
std::string unknown_feature(const Json& settings) {
  if (value_at(settings, "is_marlin_format") == true) return "is_marlin_format";
  if (text_at(settings, "backend") == "llm-awq") return "the backend llm-awq";
  if (const std::string word = text_at(settings, "pack_dtype");
      !word.empty() && !word.ends_with("int32"))
    return "the pack_dtype " + word;
  if (const std::string type = text_at(settings, "data_type");
      !is_one_of(type, {"", "int", "int_sym", "int_asym"}))
    return "the data_type " + type;
  if (const uint64_t bits = count_in(value_at(settings, "act_bits")); bits != 0 && bits < 16)
    return "quantized activations";
  for (const char* key : {"rotation", "rotation_config", "spinquant_config", "hadamard_config"})
    if (const Json& value = value_at(settings, key); !value.empty() && value != false) return key;
  return "";
}

// GPTQModel has changed how it stores z - 1, and only its version tells.
ColumnLayout by_version_of_gptqmodel(const Declaration& declaration) {
  static const RE2 form(R"(gptqmodel:(\d+)\.(\d+).*)");
  for (const std::string& quantizer : texts_in(declaration.setting("meta.quantizer"))) {
    std::pair<unsigned, unsigned> version;
    if (!RE2::FullMatch(quantizer, form, &version.first, &version.second)) continue;
    if (version < std::pair(7U, 0U)) return ColumnLayout::GptqModelEarly;
    if (version > std::pair(7U, 7U)) return ColumnLayout::GptqModelLate;
  }
  return ColumnLayout::GptqLessOne;
}

// Returns an entry for ModuleRules. `dynamic` matches from the start, and `extra_config` anywhere.
std::string entry_of_override(QuantMethod method, std::string key) {
  static const RE2 name(R"([\w.]+)"), quoted_name(R"(\^((?:\w|\\\.)+)\$)");
  if (method == QuantMethod::AutoRound)
    return RE2::FullMatch(key, name) ? key : "re:.*(?:" + key + ")";
  if (key.starts_with("+:") || key.starts_with("-:")) key.erase(0, 2);
  std::string module;
  if (!RE2::FullMatch(key, quoted_name, &module)) return "re:" + key;
  std::erase(module, '\\');
  return module;
}

}  // namespace

void choose_column_layout(Declaration& declaration) {
  const auto refuse = [&](const std::string& feature) {
    declaration.name += " with " + feature;
    declaration.method = QuantMethod::Other;
    declaration.layout = ColumnLayout::None;
  };
  for (const Json* place : std::as_const(declaration).places())
    if (const std::string feature = unknown_feature(*place); !feature.empty())
      return refuse(feature);
  for (const std::string& label : layout_labels(declaration)) {
    const auto* known = std::ranges::find_if(kLayoutLabels, [&](const LayoutLabel& row) {
      return row.method == declaration.method && row.label == label;
    });
    if (known == kLayoutLabels.end()) return refuse("the format " + label);
    if (declaration.layout != ColumnLayout::None && declaration.layout != known->layout)
      return refuse("formats that contradict each other");
    declaration.layout = known->layout;
  }
  if (declaration.layout == ColumnLayout::None)
    declaration.layout =
        std::ranges::find(kLayoutLabels, declaration.method, &LayoutLabel::method)->layout;
  if (declaration.layout == ColumnLayout::GptqLessOne)
    declaration.layout = by_version_of_gptqmodel(declaration);
}

SettingsPtr column_settings(Json settings, const Json& given) {
  for (const char* key : {"bits", "group_size", "sym", "desc_act"})
    if (const Json& value = value_at(given, key); !value.is_null()) settings[key] = value;
  if (const std::string feature = unknown_feature(given); !feature.empty())
    settings["unknown"] = feature;
  return settings_from(std::move(settings), {"bits", "group_size", "sym", "desc_act", "unknown"});
}

SettingsPtr default_column_settings(const Declaration& declaration) {
  const bool is_awq = declaration.method == QuantMethod::Awq;
  const Json defaults{{"bits", declaration.setting("w_bit")},
                      {"group_size", declaration.setting("q_group_size")},
                      {"sym", !is_awq || declaration.setting("zero_point") == false},
                      {"desc_act", false}};
  Json given = Json::object();
  for (const char* key : {"bits", "group_size", "sym", "desc_act"})
    given[key] = declaration.setting(key);
  // AWQ's loaders go by `zero_point` alone.
  if (is_awq) given.erase("sym");
  return column_settings(defaults, given);
}

ModuleOverrides::ModuleOverrides(const Declaration& declaration)
    : modules_(read_rules(declaration), ModuleRules::Style::Strict) {}

const char* ModuleOverrides::key_in_config(QuantMethod method) {
  return method == QuantMethod::AutoRound ? "extra_config" : "dynamic";
}

std::pair<std::string, Json> ModuleOverrides::rule_for(QuantMethod method, std::string_view module,
                                                       const QuantSettings* settings) {
  Json value = settings != nullptr ? settings->json : Json::object();
  value.erase("desc_act");
  if (method == QuantMethod::AutoRound)
    return {std::string(module),
            settings != nullptr ? value : Json{{"bits", 16}, {"act_bits", 16}}};
  return {fmt::format("{}:^{}$", settings != nullptr ? '+' : '-',
                      RE2::QuoteMeta({module.data(), module.size()})),
          std::move(value)};
}

std::vector<std::string> ModuleOverrides::read_rules(const Declaration& declaration) {
  const Json& overrides = declaration.setting(key_in_config(declaration.method));
  if (!overrides.is_object()) return {};
  const SettingsPtr defaults = default_column_settings(declaration);
  std::map<std::string, SettingsPtr> shared;
  std::vector<std::string> entries;
  // AutoRound looks a module's name up before it tries an expression.
  for (const bool takes_names : {true, false}) {
    for (const auto& [key, given] : overrides.get_ref<const Json::object_t&>()) {
      std::string entry = entry_of_override(declaration.method, key);
      if (takes_names !=
          (declaration.method == QuantMethod::AutoRound && !entry.starts_with("re:")))
        continue;
      SettingsPtr settings;
      if (!key.starts_with("-:") && count_in(value_at(given, "bits")) < 16) {
        SettingsPtr& known = shared[given.dump()];
        settings = known = known ? known : column_settings(defaults->json, given);
      }
      rules_.push_back({key, std::move(settings)});
      entries.push_back(std::move(entry));
    }
  }
  return entries;
}

const ModuleOverrides::Rule* ModuleOverrides::find(std::string_view module) const {
  const std::vector<size_t> covering = modules_.covering(module);
  return covering.empty() ? nullptr : &rules_[std::ranges::min(covering)];
}

}  // namespace graftfs
