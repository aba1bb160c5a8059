#include "overlay/recipe/keys.h"
#include <fmt/format.h>
#include <algorithm>
#include <cmath>
#include <limits>
#include <sstream>
#include "base/text.h"
#include "codec/dtype.h"

namespace graftfs {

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
    if (std::ranges::count(key.choices,
                           key.ignores_case ? lower_case(given->text()) : given->text()) == 0) {
      given->refuse("unknown {} '{}'; use one of {}", key.noun, given->text(),
                    fmt::join(key.choices, ", "));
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

}  // namespace graftfs
