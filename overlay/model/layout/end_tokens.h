#pragma once

#include "overlay/model/checkpoint.h"

namespace graftfs {

inline constexpr std::string_view kGenerationConfigFile = "generation_config.json";

// What transformers stops generating at. Servers also stop at the tokenizer's own "eos".
struct GenerationEnds {
  std::vector<uint64_t> ids;
  bool has_stop_strings = false;
};

// The generation config overrules config.json, whose top level overrules its language section.
GenerationEnds generation_ends(const Checkpoint& model);

// Returns the name of the file in which set_end_tokens writes.
std::string_view file_of_end_tokens(const Checkpoint& model);
void set_end_tokens(Checkpoint& model, const std::vector<uint64_t>& ids);

}  // namespace graftfs
