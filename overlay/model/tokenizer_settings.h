#pragma once

// Resolves what a tokenizer's files say of its special and added tokens and its chat templates,
// with the precedence that transformers gives those files.

#include "overlay/model/checkpoint.h"

namespace graftfs {

inline constexpr std::string_view kTokenizerConfigFile = "tokenizer_config.json";

// An added token is cut out of the text before the rest is tokenized.
struct AddedToken {
  std::string text;
  bool is_special = false;
  bool is_in_config = false;
  bool strips_left = false, strips_right = false;  // It swallows the spaces on that side.
  bool is_whole_word = false;                      // It does not match inside a word.
  bool is_normalized = false;                      // It is matched after the normalizer has run.
};

// The tokens that are put around each text. Each is an id or a token's text.
struct TextFrame {
  std::vector<Json> before, after;
  bool is_understood = true;  // False if the post-processor does anything else.
};

struct TokenizerSettings {
  Json config;  // tokenizer_config.json, with the entries of special_tokens_map.json that count.
  std::map<uint64_t, AddedToken> added;
  TextFrame frame;

  // Returns the text of the token with a role such as "eos", or JSON null.
  Json special_token(std::string_view role) const;

  // Returns the text of every token that the config names. transformers adds those too.
  std::vector<std::string> named_tokens() const;
};

// `structure` is tokenizer.json, which needs no vocabulary here. It is empty if there is none.
TokenizerSettings read_tokenizer_settings(const Checkpoint& model, const nlohmann::json& structure);

// Returns the steps of one component of tokenizer.json in order, with its sequences flattened.
std::vector<nlohmann::json> tokenizer_steps(const nlohmann::json& structure, const char* component);

// Maps each template's name to its text. The usual one is "default".
using ChatTemplates = std::map<std::string, std::string>;
ChatTemplates tokenizer_chat_templates(const Checkpoint& model);

// The same, but falls back on chat_template.json, which only a processor reads.
ChatTemplates chat_templates(const Checkpoint& model);

}  // namespace graftfs
