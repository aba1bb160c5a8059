#include "overlay/mergekit/settings.h"

#include <algorithm>

#include "base/text.h"
#include "overlay/recipe/keys.h"
#include "overlay/suggestion.h"

namespace graftfs {
namespace {

// Most configs have this key. It only saves mergekit some memory, so it gets no warning.
constexpr std::string_view kWithoutEffect = "int8_mask";

double setting_value(const Node& value, const MergeParameter& parameter) {
  if (parameter.type == MergeParameter::Type::Flag) {
    const bool is_bit = value.json().is_number() && (value.number() == 0 || value.number() == 1);
    return is_bit ? value.number() : static_cast<double>(value.boolean());
  }
  to_f32(value.number(), value);
  return value.number();
}

std::vector<double> gradient_of(const Node& values, const MergeParameter& parameter,
                                Diagnostics& diagnostics) {
  std::vector<double> gradient;
  for (const Node& value : values.items()) {
    const double number = gradient.emplace_back(setting_value(value, parameter));
    if (parameter.name == "density" && (number < 0 || number > 1))
      diagnostics
          .report(code::kNoEffect, "density is a share from 0 to 1, so {} counts as {}",
                  value.text(), number < 0 ? 0 : 1)
          .at(value.place());
  }
  return gradient;
}

}  // namespace

bool passes_filter(const FilterNames& names, std::string_view filter) {
  return contains(names[0], filter) || contains(names[1], filter);
}

const Node* find_given(const Node& map, std::string_view key) {
  const Node* value = map.find(key);
  return value != nullptr && !value->is_null() ? value : nullptr;
}

void pass_over_other_keys(const Node& map, const std::vector<std::string_view>& keys,
                          StepContext& context) {
  for (const auto& [key, value] : map.entries())
    if (std::ranges::count(keys, key.text()) == 0 && key.text() != kWithoutEffect)
      context
          .report(code::kNoEffect, "'{}' means nothing here and is ignored, as in mergekit{}",
                  key.text(), suggestion(key.text(), keys))
          .at(key.place());
}

MergeSettings::MergeSettings(const Node* parameters, const MergeMethod& method, bool of_model,
                             StepContext& context) {
  if (parameters == nullptr) return;
  std::vector<std::string_view> known;
  for (const MergeParameter& parameter : method.parameters) {
    if (of_model && parameter.scope != MergeParameter::Of::Model) continue;
    known.push_back(parameter.name);
    const Node* given = find_given(*parameters, parameter.name);
    if (given == nullptr) continue;
    std::vector<Case>& cases = cases_[parameter.name];
    const std::vector<Node> items = given->items();
    if (std::ranges::none_of(items, &Node::is_map)) {
      cases.push_back({"", gradient_of(*given, parameter, context)});
      continue;
    }
    for (const Node& item : items) {
      if (!item.is_map()) item.refuse("beside filters, write this as `value: ...`");
      pass_over_other_keys(item, {"filter", "value"}, context);
      const Node* filter = find_given(item, "filter");
      if (filter != nullptr && filter->text() == "*") filter = nullptr;
      if (filter != nullptr) filters_.push_back(*filter);
      cases.push_back({filter != nullptr ? filter->text() : "",
                       gradient_of(item.at("value"), parameter, context)});
    }
  }
  pass_over_other_keys(*parameters, known, context);
}

std::optional<double> MergeSettings::find(const MergeParameter& parameter,
                                          const FilterNames& tensor, double depth) const {
  const auto cases = cases_.find(parameter.name);
  if (cases == cases_.end()) return std::nullopt;
  const auto chosen = std::ranges::find_if(
      cases->second, [&](const Case& each) { return passes_filter(tensor, each.filter); });
  if (chosen == cases->second.end() || chosen->gradient.empty()) return std::nullopt;
  const std::vector<double>& gradient = chosen->gradient;
  const double place = depth * static_cast<double>(gradient.size() - 1);
  const auto below = static_cast<size_t>(place);
  if (parameter.type == MergeParameter::Type::Flag) return gradient[below];
  const double share = place - static_cast<double>(below);
  return (1 - share) * gradient[below] + share * gradient[std::min(below + 1, gradient.size() - 1)];
}

MergeValues resolve_values(const MergeMethod& method, MergeParameter::Of scope,
                           std::initializer_list<const MergeSettings*> levels,
                           const FilterNames& tensor, double depth) {
  MergeValues values;
  for (const MergeParameter& parameter : method.parameters) {
    if (parameter.scope != scope) continue;
    std::optional<double> value;
    for (const MergeSettings* level : levels)
      if (!value) value = level->find(parameter, tensor, depth);
    if (!value) value = parameter.fallback;
    if (!value)
      fail(
          "{} needs `{}`, and none applies; give it under `parameters`, with a last `value` that "
          "has no filter",
          method.name, parameter.name);
    values[parameter.name] = *value;
  }
  return values;
}

}  // namespace graftfs
