#include "overlay/plan/overrides.h"

#include "overlay/recipe/selection.h"

namespace graftfs {

std::shared_ptr<const Family> compile_overrides(const Node& architecture) {
  Json facts = Json::object();
  for (const auto& [key, value] : architecture.entries()) {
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
  return std::make_shared<const Family>(std::move(facts));
}

}  // namespace graftfs
