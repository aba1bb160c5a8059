#pragma once

#include "overlay/dialect/gguf/settings.h"
#include "overlay/model/checkpoint.h"

namespace graftfs {

inline constexpr std::string_view kPreTokenizerKey = "tokenizer.ggml.pre";

struct TokenizerKeys {
  GgufKeys keys;
  mode_t mode = 0444;
  bool unknown_pre = false;  // The keys then lack kPreTokenizerKey.
  // Whether it drops the spaces after its special tokens, and has those of Phi-3.
  bool strips_like_phi3 = false;
  std::vector<std::string> advice, notes;
};

// The vocabulary, the special tokens and the chat templates. Views that follow each other with the
// same tokenizer share its memory.
TokenizerKeys tokenizer_keys(const Checkpoint& model, const ModelSettings& settings);

}  // namespace graftfs
