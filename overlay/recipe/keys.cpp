#include "overlay/recipe/keys.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/text.h"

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

}  // namespace graftfs
