#include "overlay/model/layout/end_tokens.h"

#include "overlay/model/layout/model_layout.h"

namespace graftfs {

GenerationEnds generation_ends(const Checkpoint& model) {
  // transformers passes over a generation config that it cannot read.
  const Json generation = model.try_read_json(GenerationEnds::kFile), config = model.read_json();
  const Json* given = &value_at(generation, "eos_token_id");
  for (const std::string& section : language_sections(config))
    if (given->is_null()) given = &value_at(section_at(config, section), "eos_token_id");
  GenerationEnds ends;
  ends.has_stop_strings = !value_at(generation, "stop_strings").empty();
  // A single number iterates as a list of one.
  for (const Json& id : *given)
    if (id.is_number_unsigned()) ends.ids.push_back(id);
  return ends;
}

}  // namespace graftfs
