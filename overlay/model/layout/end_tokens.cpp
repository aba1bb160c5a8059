#include "overlay/model/layout/end_tokens.h"

#include "overlay/model/layout/model_layout.h"

namespace graftfs {
namespace {

constexpr const char* kEndTokensKey = "eos_token_id";

}  // namespace

GenerationEnds generation_ends(const Checkpoint& model) {
  // transformers passes over a generation config that it cannot read.
  const Json generation = model.try_read_json(kGenerationConfigFile),
             config = model.try_read_json();
  const Json* given = &value_at(generation, kEndTokensKey);
  for (const std::string& section : language_sections(config))
    if (given->is_null()) given = &value_at(section_at(config, section), kEndTokensKey);
  GenerationEnds ends;
  ends.has_stop_strings = !value_at(generation, "stop_strings").empty();
  // A single number iterates as a list of one.
  for (const Json& id : *given)
    if (id.is_number_unsigned()) ends.ids.push_back(id);
  return ends;
}

std::string_view file_of_end_tokens(const Checkpoint& model) {
  return model.files.contains(kGenerationConfigFile) ? kGenerationConfigFile : kConfigFile;
}

void set_end_tokens(Checkpoint& model, const std::vector<uint64_t>& ids) {
  const std::string file(file_of_end_tokens(model));
  if (ids == generation_ends(model).ids || !model.files.contains(file)) return;
  Json config = model.try_read_json(file);
  // An unreadable file is replaced, since no loader could use it either.
  if (config.empty()) model.files.erase(file);
  for (const std::string& path : language_sections(config))
    if (Json& section = section_at(config, path); path.empty() || section.contains(kEndTokensKey))
      section[kEndTokensKey] = ids.size() == 1 ? Json(ids.front()) : Json(ids);
  model.write_json(config, file);
}

}  // namespace graftfs
