#include "overlay/model/layout/family.h"

#include <fmt/core.h>

#include <mutex>

#include <architecture_table.h>

namespace graftfs {
namespace {

// Parsing all of the derived table would slow every start, so an entry is found in its text,
// where only the keys of the top level have an indent of one space.
Json derived_entry(std::string_view key) {
  const std::string lead = fmt::format("\n \"{}\": ", key);
  const size_t found = kDerivedArchitectures.find(lead);
  if (found == std::string_view::npos || key.find('"') != std::string_view::npos) return nullptr;
  std::string_view text = kDerivedArchitectures.substr(found + lead.size());
  text = text.substr(0, std::min(text.find(",\n \""), text.rfind('}')));
  return Json::parse(text);
}

Json written_entry(std::string_view key) {
  static const Json table = Json::parse(kWrittenArchitectures);
  return table.value(key, Json());
}

// Maps and lists of patterns grow. Anything else is replaced.
void add_facts(Json& facts, const Json& more) {
  for (const auto& [key, value] : more.items()) {
    if (value.is_null()) continue;
    Json& known = facts[key];
    if (value.is_object() && known.is_object())
      add_facts(known, value);
    else if (value.is_array() && known.is_array() && key != "ties")
      known.insert(known.begin(), value.begin(), value.end());
    else
      known = value;
  }
}

std::vector<NameRule> name_rules(const Json& facts, const char* key) {
  std::vector<NameRule> rules;
  const Json given = facts.value(key, Json::object());
  for (const auto& [from, to] : given.items()) {
    rules.push_back({Pattern(from), {}});
    // Iterating over a string visits the string.
    for (const Json& text : to) rules.back().to.emplace_back(text.get<std::string>());
  }
  return rules;
}

}  // namespace

Family::Family(Json given)
    : facts(std::move(given)),
      renames(name_rules(facts, "renames")),
      mlx_renames(name_rules(facts, "mlx_renames")) {
  for (size_t mark = 0; mark < marks.size(); ++mark)
    for (const Json& text : facts.value(kMarkKeys.at(mark), Json::array()))
      marks.at(mark).emplace_back(text.get<std::string>());
  const Json fused = facts.value("fused", Json::object());
  for (const auto& [whole, leaves] : fused.items())
    for (const Json& leaf : leaves) fused_into.emplace(leaf.get<std::string>(), whole);
}

bool is_known_family(std::string_view model_type) { return !derived_entry(model_type).is_null(); }

std::shared_ptr<const Family> find_family(std::string_view model_type,
                                          std::string_view model_class) {
  Json own = derived_entry(model_type);
  if (const Json differences = derived_entry(model_class); !own.is_null() && !differences.is_null())
    own.update(differences);
  Json facts = written_entry("*");
  add_facts(facts, own);
  if (model_type != "*") add_facts(facts, written_entry(model_type));

  // The mutex guards the map, which the table bounds. A family never changes once it is in it.
  static std::mutex mutex;
  static std::map<std::string, std::shared_ptr<const Family>> compiled;
  const std::lock_guard lock(mutex);
  std::shared_ptr<const Family>& family = compiled[facts.dump()];
  if (!family) family = std::make_shared<const Family>(std::move(facts));
  return family;
}

}  // namespace graftfs
