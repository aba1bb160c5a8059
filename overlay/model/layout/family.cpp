#include "overlay/model/layout/family.h"
#include <architecture_table.h>
#include <fmt/core.h>
#include <fmt/format.h>
#include <mutex>
#include "base/error.h"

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

const Json& gguf_table() {
  static const Json table = Json::parse(kGgufArchitectures);
  return table;
}

// The others are parts of entries.
bool is_model_type(std::string_view key) { return key != "*" && !key.starts_with('+'); }

void patch_with(Json& facts, std::string_view key) {
  const Json& entry = gguf_table().at(key);
  for (const Json& base : entry.value("like", Json::array()))
    patch_with(facts, base.get<std::string>());
  facts.merge_patch(entry);
}

std::optional<GgufType> type_listed_in(const Json& facts, std::string_view key) {
  for (const GgufType type : kListedGgufTypes)
    if (facts.value(gguf_type_name(type), Json::object()).contains(key)) return type;
  for (const Json& patch : facts.value("rope", Json::object()))
    if (const auto type = patch.is_object() ? type_listed_in(patch, key) : std::nullopt)
      return type;
  return std::nullopt;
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

Json gguf_family(std::string_view model_type) {
  if (!is_model_type(model_type) || !gguf_table().contains(model_type)) {
    std::vector<std::string> known;
    for (const auto& entry : gguf_table().items())
      if (is_model_type(entry.key())) known.push_back(entry.key());
    if (model_type.empty()) fail("GGUF needs a config.json with a model_type");
    fail("graftfs cannot make GGUF of the model_type '{:.100}'; it knows {}", model_type,
         fmt::join(known, ", "));
  }
  Json facts = gguf_table().at("*");
  patch_with(facts, model_type);
  return facts;
}

Json gguf_family_called(std::string_view architecture) {
  for (const auto& entry : gguf_table().items())
    if (entry.value().value("architecture", Json()) == architecture)
      return gguf_family(entry.key());
  return Json::object();
}

std::optional<GgufType> listed_gguf_type(std::string_view key) {
  for (const Json& entry : gguf_table())
    if (const auto type = type_listed_in(entry, key)) return type;
  return std::nullopt;
}

}  // namespace graftfs
