#pragma once

// Reads a tokenizer's tokens in GGUF's terms, from whichever files it has.

#include "overlay/model/checkpoint.h"

namespace graftfs {

// The values are GGUF's own.
enum class TokenType : uint8_t { Normal = 1, Unknown, Control, UserDefined, Unused, Byte };

struct Token {
  std::string text;
  float score = 0;
  TokenType type = TokenType::Normal;
};

struct TokenList {
  bool is_byte_level = false;  // Else it is SentencePiece, or made from that.
  std::vector<Token> tokens;
  std::vector<std::string> merges;  // The two parts, with a space between.
  // tokenizer.json without its vocabulary and merges. Empty if there is none.
  nlohmann::json structure = nlohmann::json::object();
  bool prepends_space = false;
  std::vector<std::string> left_out;  // Added tokens that have no row in the embedding.
};

// Returns exactly `count` tokens. `config` is tokenizer_config.json.
TokenList read_token_list(const Checkpoint& model, const Json& config, uint64_t count);

// Returns the steps of one component of tokenizer.json in order, with its sequences flattened.
std::vector<nlohmann::json> tokenizer_steps(const nlohmann::json& structure, const char* component);

}  // namespace graftfs
