#pragma once

#include "overlay/model/checkpoint.h"

namespace graftfs {

// What transformers stops generating at. Servers also stop at the tokenizer's own "eos".
struct GenerationEnds {
  static constexpr std::string_view kFile = "generation_config.json";

  std::vector<uint64_t> ids;
  bool has_stop_strings = false;
};

// The generation config overrules config.json, whose top level overrules its language section.
GenerationEnds generation_ends(const Checkpoint& model);

}  // namespace graftfs
