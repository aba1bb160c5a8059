#include "overlay/recipe/keys.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <sstream>

#include "base/text.h"
#include "overlay/suggestion.h"

namespace graftfs {
namespace {

struct FloatDtypeNames {
  Dtype dtype;
  std::string_view in_recipe, in_config, also;
};

constexpr std::array<FloatDtypeNames, 3> kFloatDtypeNames{{
    {Dtype::BF16, "bf16", "bfloat16", "bf16"},
    {Dtype::F16, "f16", "float16", "fp16"},
    {Dtype::F32, "f32", "float32", "fp32"},
}};

}  // namespace

Node bind_keys(Node map, const RecipeKeys& keys) {
  std::vector<std::string_view> names(keys.size());
  std::ranges::transform(keys, names.begin(), &RecipeKey::name);
  map.allow_keys(names);
  for (const RecipeKey& key : keys) {
    const Node* given = map.find(key.name);
    if (given == nullptr && key.fallback == kRequired)
      map.refuse_form("'{}' is missing: {}", key.name, key.help);
    if (given == nullptr && key.fallback != kOptional)
      map.add(key.name, Node::of_text(std::string(key.fallback), map.place()));
    if (given == nullptr || key.choices.empty()) continue;
    for (const Node& one : key.takes == Takes::Texts ? given->items() : std::vector{*given}) {
      if (std::ranges::count(key.choices, key.ignores_case ? lower_case(one.text()) : one.text()) ==
          0)
        one.refuse("unknown {} '{}'{}", key.noun, one.text(),
                   suggestion(one.text(), key.choices, key.listed_by));
    }
  }
  return map;
}

uint64_t side_of(const Node& number) {
  const int64_t side = number.integer();
  if (side < 0 || side > static_cast<int64_t>(kMaxBytes))
    number.refuse("a size must be from 0 to {}, not {}", kMaxBytes, side);
  return static_cast<uint64_t>(side);
}

std::vector<uint64_t> numbers_of(const Node& ranges, uint64_t count, std::string_view noun) {
  std::vector<uint64_t> numbers;
  for (const Node& item : ranges.items()) {
    std::istringstream text(item.text());
    for (std::string range; std::getline(text, range, ',');) {
      range.erase(0, range.find_first_not_of(' ')).erase(range.find_last_not_of(' ') + 1);
      const size_t dash = range.find('-');
      const auto first = parse_unsigned(range.substr(0, dash));
      auto last = dash == std::string::npos ? first : parse_unsigned(range.substr(dash + 1));
      if (first && dash + 1 == range.size()) last = std::max(*first + 1, count) - 1;
      if (!first || !last)
        item.refuse("'{}' is not {} {} number or range; write an order as \"0-15,8-31\"", range,
                    noun == "expert" ? "an" : "a", noun);
      for (uint64_t number = *first;; number = number < *last ? number + 1 : number - 1) {
        if (numbers.size() == kMaxListedNumbers)
          item.refuse("an order can have at most {} {}s", kMaxListedNumbers, noun);
        numbers.push_back(number);
        if (number == *last) break;
      }
    }
  }
  if (numbers.empty()) ranges.refuse("the order names no {}; write it as \"0-15,8-31\"", noun);
  return numbers;
}

float to_f32(double value, const Node& where) {
  if (std::abs(value) > std::numeric_limits<float>::max())
    where.refuse("{} does not fit F32, in which the arithmetic is done", value);
  return static_cast<float>(value);
}

RecipeKey dtype_key(std::string_view fallback) {
  RecipeKey key{"to", Takes::Text, fallback, "the dtype", {}, "dtype", true};
  for (const FloatDtypeNames& names : kFloatDtypeNames)
    for (const std::string_view name : {names.in_recipe, names.also, names.in_config})
      append_new(key.choices, name);
  return key;
}

std::vector<std::string_view> float_dtype_names() {
  std::vector<std::string_view> names(kFloatDtypeNames.size());
  std::ranges::transform(kFloatDtypeNames, names.begin(), &FloatDtypeNames::in_recipe);
  return names;
}

std::optional<Dtype> float_dtype_named(std::string_view name) {
  const std::string text = lower_case(name);
  for (const FloatDtypeNames& names : kFloatDtypeNames)
    if (is_one_of(text, {names.in_recipe, names.in_config, names.also})) return names.dtype;
  return std::nullopt;
}

Dtype target_dtype(const Node& arguments) { return *float_dtype_named(arguments.at("to").text()); }

std::string_view config_dtype_name(Dtype dtype) {
  return std::ranges::find(kFloatDtypeNames, dtype, &FloatDtypeNames::dtype)->in_config;
}

}  // namespace graftfs
