#include <cmath>

#include "base/error.h"
#include "base/text.h"
#include "overlay/dialect/gguf/conversion.h"

namespace graftfs {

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
    if (!result.is_number() || !operand.is_number()) fail("config.json: {} needs numbers", choice);
    const double left = result, right = operand;
    result = words[i] == "+" ? left + right : words[i] == "*" ? left * right : left / right;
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

}  // namespace graftfs
