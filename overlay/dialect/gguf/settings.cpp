#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/text.h"
#include "overlay/dialect/gguf/conversion.h"

namespace graftfs {
namespace {

Json operated(double left, std::string_view sign, double right) {
  if (sign == "<") return left < right;
  if (sign == "==") return left == right;
  if (sign == "^") return std::pow(left, right);
  if (sign == "//") return std::floor(left / right);
  if (sign == "/") return left / right;
  return sign == "*" ? left * right : sign == "+" ? left + right : left - right;
}

}  // namespace

ModelSettings::ModelSettings(const Json& config, const Json& family) {
  add("", family.at("defaults"));
  for (const std::string& section : language_sections(config)) add("", section_at(config, section));
  add("vision_config.", value_at(config, "vision_config"));
  values_["rope.rope_type"] = "default";
  if (!find("rope_theta").is_null()) values_["rope.rope_theta"] = find("rope_theta");
  for (const char* name : {"rope_parameters", "rope_scaling"}) {
    const Json rope = find(name);
    if (!rope.is_object()) continue;
    const Json full = rope.value("full_attention", rope);
    if (full.contains("type")) values_["rope.rope_type"] = full.at("type");
    add("rope.", full);
    add("local_rope.", rope.value("sliding_attention", Json()));
  }
  if (const Json layers = find("per_layer_config"); layers.is_object() && !layers.empty())
    add("full.", layers.front());
  // llama.cpp expects four sections.
  if (Json& sections = values_["rope.mrope_section"]; sections.is_array() && sections.size() == 3)
    sections.push_back(0);
  for (const auto& [name, expression] : family.at("derived").items())
    values_[name] = evaluate(expression.get<std::string>());
}

void ModelSettings::add(std::string_view prefix, const Json& values) {
  if (!values.is_object()) return;
  for (const auto& [name, value] : values.items()) values_[std::string(prefix) + name] = value;
}

const Json& ModelSettings::find(std::string_view name) const {
  static const Json none;
  const auto found = values_.find(name);
  return found != values_.end() ? found->second : none;
}

Json ModelSettings::term(std::string_view word) const {
  if (word.starts_with('#'))
    return find(word.substr(1)).is_array() ? Json(find(word.substr(1)).size()) : Json();
  return word.find_first_of("0123456789") == 0 ? Json::parse(word) : find(word);
}

Json ModelSettings::evaluate_choice(std::string_view choice) const {
  const std::vector<std::string_view> words = split_at(choice, " ");
  Json result = term(words.front());
  for (size_t i = 1; i + 1 < words.size(); i += 2) {
    const Json operand = term(words[i + 1]);
    if (result.is_null() || operand.is_null()) return nullptr;
    if (words[i] == "if") {
      if (operand == (operand.is_boolean() ? Json(false) : Json(0))) return nullptr;
      continue;
    }
    if (!result.is_number() || !operand.is_number()) fail("config.json: {} needs numbers", choice);
    result = operated(result, words[i], operand);
  }
  return result;
}

Json ModelSettings::evaluate(std::string_view expression) const {
  const std::vector<std::string_view> choices = split_at(expression, " | ");
  for (const std::string_view choice : choices)
    if (Json value = evaluate_choice(choice); !value.is_null() || choice == "null") return value;
  fail("config.json does not give {}, which GGUF needs", choices.back());
}

double ModelSettings::number(std::string_view expression) const {
  const Json value = evaluate(expression);
  if (!value.is_number() || !(value > 0) || !std::isfinite(value.get<double>()))
    fail("config.json: {} must be a number above zero", expression);
  return value;
}

uint64_t ModelSettings::count(std::string_view expression) const {
  const double value = number(expression);
  if (value != std::trunc(value) || value > INT32_MAX)
    fail("config.json: {} must be a whole number below 2^31, not {}", expression, value);
  return static_cast<uint64_t>(value);
}

std::string one_line(const Json& value) {
  std::string text = dump_json(value);
  std::erase(text, '\n');
  return text;
}

const Json& gguf_entry_for(const ModelLayout& layout) {
  const Json& family = gguf_family(layout.model_type());
  for (const auto& [other, signs] : value_at(family, "variants").items()) {
    const ModelSettings settings(layout.config(), family);
    for (const auto& [name, value] : signs.items())
      if (settings.find(name) == value) return gguf_family(other);
  }
  return family;
}

void check_assumptions(const Json& family, const ModelSettings& settings,
                       Diagnostics& diagnostics) {
  for (const auto& entry : family.at("assumes").items()) {
    const std::string& name = entry.key();
    const Json &allowed = entry.value(), &value = settings.find(name);
    const auto is_allowed = [&](const Json& each) { return std::ranges::count(allowed, each) > 0; };
    if (value.is_null() || is_allowed(value) ||
        (value.is_array() && std::ranges::all_of(value, is_allowed)))
      continue;
    if (const Json ratio = family.value("moot_at_one", Json::object()).value(name, Json());
        ratio.is_string() && settings.evaluate(ratio.get<std::string>()) == 1)
      continue;
    diagnostics
        .report(code::kIgnoredSetting,
                "would answer differently, since it computes as if {} were {}, and not {:.100}",
                name, allowed.empty() ? "unset" : one_line(allowed.front()), one_line(value))
        .concerning({Loader::LlamaCpp});
  }
  if (family.contains("advice")) diagnostics.add({code::kLongContext, family.at("advice")});
}

void write_listed_keys(const Json& family, const ModelSettings& settings, GgufModel& gguf) {
  for (const GgufType type : kListedGgufTypes) {
    for (const auto& entry : value_at(family, gguf_type_name(type)).items()) {
      const std::string expression = entry.value();
      if (const Json value = settings.evaluate(expression); !value.is_null())
        gguf.keys.emplace(
            gguf.own_key(entry.key()),
            with_context("config.json: " + expression, [&] { return GgufValue(type, value); }));
    }
  }
}

}  // namespace graftfs
