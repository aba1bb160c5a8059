#include "overlay/plan/architecture.h"

#include <algorithm>

#include "base/text.h"
#include "overlay/model/layout/family.h"
#include "overlay/recipe/selection.h"

namespace graftfs {

std::shared_ptr<const Family> compile_overrides(const Node& layout) {
  Json facts = Json::object();
  for (const auto& [key, value] : layout.entries()) {
    Json& fact = facts[key.text()];
    if (key.text() == "like") {
      if (!is_known_family(value.text()))
        value.refuse("graftfs does not know the model_type '{}' either; name one such as llama",
                     value.text());
      fact = value.text();
    } else if (key.text() == "renames") {
      for (const auto& [from, to] : value.entries())
        fact[patterns_of(from).front().text()] = template_of(to).text();
    } else if (key.text() == "ties") {
      if (value.items().size() < 2) value.refuse("`ties` lists an embedding and what shares it");
      for (const Node& name : value.items()) fact[0].push_back(name.text());
    } else {
      for (const Pattern& pattern : patterns_of(value)) fact.push_back(pattern.text());
    }
    if (fact.is_null()) facts.erase(key.text());
  }
  // A router has a row for each expert.
  for (const Json& pattern : facts.value("router", Json::array()))
    facts["by_expert"].push_back(pattern);
  return std::make_shared<const Family>(facts);
}

IdlePatterns::IdlePatterns(const std::optional<Node>& architecture) {
  if (!architecture) return;
  // A tied head need not be stored.
  for (const auto& [key, value] : architecture->entries())
    if (!is_one_of(key.text(), {"like", "renames", "ties", "output_head"}))
      for (const Pattern& pattern : patterns_of(value)) idle_.emplace_back(pattern, key);
}

void IdlePatterns::meet(const Tensors& tensors) {
  std::erase_if(idle_, [&](const auto& idle) {
    return std::ranges::any_of(tensors, [&](auto& each) { return idle.first.matches(each.first); });
  });
}

void IdlePatterns::report(Diagnostics& diagnostics) const {
  for (const auto& [pattern, key] : idle_)
    diagnostics
        .report(code::kUnmatchedPattern, "{}: '{}' matches no tensor", key.text(), pattern.text())
        .at(key.place());
}

}  // namespace graftfs
