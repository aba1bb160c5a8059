#include "overlay/model/layout/expression.h"

#include <algorithm>
#include <cmath>

#include "base/text.h"

namespace graftfs {
namespace {

constexpr int kMaxDefaultsDeep = 4;
constexpr double kLargestSize = 1e15;

bool take_letter(std::string_view& text, char letter) {
  if (!text.starts_with(letter)) return false;
  text.remove_prefix(1);
  return true;
}

std::optional<Json> calculate(const std::optional<Json>& left, char operation,
                              const std::optional<Json>& right) {
  if (!left || !right || !left->is_number() || !right->is_number()) return std::nullopt;
  const double first = *left, second = *right;
  const double result = operation == '+'   ? first + second
                        : operation == '-' ? first - second
                        : operation == '*' ? first * second
                        : operation == '/' ? std::floor(first / second)
                                           : std::fmod(first, second);
  return std::isfinite(result) ? std::optional<Json>(result) : std::nullopt;
}

// As Python has it.
bool is_truthy(const Json& value) {
  if (value.is_boolean()) return value.get<bool>();
  if (value.is_string()) return !value.get_ref<const std::string&>().empty();
  return !value.empty() && value != 0;
}

// Transformers lets each layer have its own value of any setting.
bool varies_by_layer(const Json& section, std::string_view key) {
  return std::ranges::any_of(value_at(section, "per_layer_config"), [&](const Json& layer) {
    return layer.contains(key) || layer.contains("skip");
  });
}

}  // namespace

std::optional<uint64_t> Evaluator::size(std::string_view expression) const {
  std::vector<std::string_view> parts = split_at(expression, " if ");
  if (parts.size() > 1 && holds(parts[1]) != true) return std::nullopt;
  const Value value = sum(parts[0], 0);
  if (!value || !value->is_number() || !(*value >= 0 && *value < kLargestSize)) return std::nullopt;
  return static_cast<uint64_t>(value->get<double>());
}

std::optional<bool> Evaluator::holds(std::string_view condition, uint64_t layer) const {
  std::optional<bool> result = true;
  if (condition.empty()) return result;
  if (constexpr std::string_view kUnless = "unless "; condition.starts_with(kUnless)) {
    result = holds(condition.substr(kUnless.size()), layer);
    return result ? std::optional(!*result) : result;
  }
  for (const std::string_view text : split_at(condition, " and ")) {
    const std::optional<bool> found = test(text, layer);
    if (found == false) return false;
    if (!found) result.reset();
  }
  return result;
}

std::optional<bool> Evaluator::test(std::string_view text, uint64_t layer) const {
  std::vector<std::string_view> words = split_at(text, " ");
  const bool is_negated = words.front() == "not";
  if (is_negated) words.erase(words.begin());
  const Value left = sum(words.front(), layer);
  if (!left) return std::nullopt;
  if (words.size() == 1) return is_truthy(*left) != is_negated;
  const Value right = sum(words.back(), layer);
  if (!right) return std::nullopt;
  if (words[1] == "==") return (*left == *right) != is_negated;
  if (words[1] == "in") return (std::count(right->begin(), right->end(), *left) > 0) != is_negated;
  if (!left->is_number() || !right->is_number()) return std::nullopt;
  return (*left < *right) != is_negated;
}

Evaluator::Value Evaluator::sum(std::string_view& text, uint64_t layer) const {
  Value value = product(text, layer);
  while (text.find_first_of("+-") == 0) {
    const char sign = text.front();
    text.remove_prefix(1);
    value = calculate(value, sign, product(text, layer));
  }
  return value;
}

Evaluator::Value Evaluator::product(std::string_view& text, uint64_t layer) const {
  Value value = operand(text, layer);
  while (text.find_first_of("*/%") == 0) {
    const char sign = text.front();
    text.remove_prefix(1);
    value = calculate(value, sign, operand(text, layer));
  }
  return value;
}

Evaluator::Value Evaluator::operand(std::string_view& text, uint64_t layer) const {
  if (take_letter(text, '(')) {
    Value value = sum(text, layer);
    take_letter(text, ')');
    return value;
  }
  // A list, a text or a negative number is never one of several operands.
  const bool is_alone = text.find_first_of("['-") == 0;
  const std::string_view word =
      text.substr(0, is_alone ? text.npos : text.find_first_of("+-*/%)["));
  text.remove_prefix(word.size());
  if (word == "i") return Json(layer);
  if (word.starts_with('?')) return std::nullopt;
  if (word.find_first_of("['-0123456789") == 0 || is_one_of(word, {"true", "false", "null"})) {
    std::string json(word);
    std::ranges::replace(json, '\'', '"');
    Json value = Json::parse(json, nullptr, false);
    return value.is_discarded() ? std::nullopt : std::make_optional(std::move(value));
  }
  Value value = setting(word);
  if (!text.starts_with("[i]")) return value;
  text.remove_prefix(3);
  return value && value->is_array() && layer < value->size() ? Value((*value)[layer])
                                                             : std::nullopt;
}

Evaluator::Value Evaluator::setting(std::string_view key) const {
  const auto given = [&](std::string_view name) {
    return name.starts_with('^') ? find_path(config_, name.substr(1)) : find_path(section_, name);
  };
  if (varies_by_layer(section_, key)) return std::nullopt;
  const Json* value = given(key);
  for (const Json& spelling : facts_.value("~" + std::string(key), Json::array())) {
    const Json* other = given(spelling.get_ref<const std::string&>());
    if (other != nullptr && value != nullptr && *other != *value) return std::nullopt;
    if (other != nullptr) value = other;
  }
  if (value != nullptr && !value->is_null()) return std::make_optional(*value);
  const auto fallback = facts_.find("=" + std::string(key));
  if (fallback == facts_.end()) return Json();
  std::string_view text = fallback->get_ref<const std::string&>();
  // A null stays null, unless the default is worked out from other settings.
  const bool is_fixed = text == "true" || text.find_first_not_of("-.0123456789") == text.npos;
  if (value != nullptr && is_fixed) return Json();
  if (depth_ == kMaxDefaultsDeep) return std::nullopt;
  ++depth_;
  Value result = sum(text, 0);
  --depth_;
  return result && result->is_null() ? std::nullopt : result;
}

}  // namespace graftfs
