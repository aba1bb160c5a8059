#include "overlay/model/layout/gguf_family.h"

#include <architecture_table.h>
#include <fmt/format.h>

#include "base/error.h"

namespace graftfs {
namespace {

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
