#pragma once

// A tokenizer in GGUF's terms, and the stages that bring it there.

#include <set>
#include <unordered_map>

#include "codec/gguf_value.h"
#include "overlay/model/tokenizer_settings.h"

namespace graftfs {

// SentencePiece writes a space as this.
inline constexpr std::string_view kSpacePiece = "▁";

// The values are GGUF's own.
enum class TokenType : uint8_t { Normal = 1, Unknown, Control, UserDefined, Unused, Byte };

struct Token {
  std::string text;
  float score = 0;
  TokenType type = TokenType::Normal;
};

// llama.cpp calls these "gpt2", "llama" and "t5".
enum class TokenizerKind : uint8_t { ByteLevel, Pieces, Unigram };

// Which runs of text between added tokens get a space in front. llama.cpp has the first and last.
enum class SpacePrefix : uint8_t { Never, AtStart, UnlessSpaced, Always };

// What a tokenizer in SentencePiece's style does to text before it cuts it.
struct TextRules {
  SpacePrefix prefix = SpacePrefix::Never;
  bool squeezes_spaces = false;
  bool composes = false;  // It normalizes to NFC.
  std::string charsmap;   // SentencePiece's compiled table of replacements.
  // These say what the normalizer has done by the time that normalized added tokens are matched.
  bool normalizer_prefixes = false, normalizer_escapes = false;
};

struct TokenList {
  TokenizerKind kind = TokenizerKind::ByteLevel;
  std::vector<Token> tokens;
  std::vector<std::string> merges;  // The two parts, with a space between.
  bool has_scores = false;          // The scores are those of tokenizer.model.
  // tokenizer.json without its vocabulary and merges. Empty if there is none.
  nlohmann::json structure = nlohmann::json::object();
  TokenizerSettings settings;
  TextRules rules;
  std::optional<std::string_view> pre;  // Null if llama.cpp has no known name for it.
  std::optional<uint64_t> unknown_id;   // Unigram gives this token for a character that it lacks.
  std::set<uint64_t> whole_pieces;      // SentencePiece's user-defined pieces.
  bool strips_like_phi3 = false;
  // If set, llama.cpp joins the pieces by their merges, with its model "gemma4".
  bool is_gemma4 = false;
  Diagnostics diagnostics;

  // Refuses the tokenizer. `cause` is a sentence about it, such as "it has dropout".
  void differs(std::string_view cause);

  // The keys point into `tokens`. Of equal texts, the first wins.
  std::unordered_map<std::string_view, uint64_t> ids_by_text() const;
};

// Returns exactly `count` tokens, from whichever files the model has.
TokenList read_token_list(const Checkpoint& model, std::string_view model_type, uint64_t count);

// Returns a SentencePiece model as a list. Throws unless `bytes` are one.
TokenList read_piece_model(const std::string& bytes);

// Gives the tokens the scores with which llama.cpp joins them as the merges do.
void score_by_merges(TokenList& list);

// Whether the tokens come out the same if each run of newlines is cut out, and taken whole if it is
// a token.
bool merges_keep_lines_apart(const TokenList& list);

// Sets `rules` and `pre` from the structure, and refuses all that llama.cpp does not reproduce.
void match_structure(TokenList& list, std::string_view model_type);

// Gives each added token the type with which llama.cpp finds it as the tokenizer does.
void put_added_tokens(TokenList& list, std::string_view model_type);

// Whether the text is shaped like "<s>" or "[INST]", and so is no part of ordinary text.
bool is_marker_token(std::string_view text);

// Whether the text is a token such as "<0x0A>".
bool is_byte_token(std::string_view text);

// llama.cpp stops at these texts, whatever the keys say.
bool is_known_end_token(std::string_view text);

// The keys of all chat templates start with that of the usual one.
inline constexpr std::string_view kChatTemplateKey = "tokenizer.chat_template";
GgufKeys chat_template_keys(const ChatTemplates& templates);

std::vector<std::string_view> utf8_characters(std::string_view text);

}  // namespace graftfs
