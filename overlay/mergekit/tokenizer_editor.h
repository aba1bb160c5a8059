#pragma once

// Adds tokens to a tokenizer or takes its last ones away, in all the files that list them.

#include <unordered_map>

#include "overlay/model/tokenizer.h"

namespace graftfs {

class TokenizerEditor {
 public:
  // A token that the tokenizer's settings mention.
  struct Named {
    std::string text;
    bool is_in_prompts;  // It begins or ends a text. A model can do without a row for the others.
  };

  // `vocabulary` is that of `model`.
  TokenizerEditor(const Checkpoint& model, const Vocabulary& vocabulary, std::string label);

  std::vector<Named> named_tokens() const;

  // Without tokenizer.json, only added tokens can be taken away.
  uint64_t least_size() const;
  void truncate(uint64_t size);

  // Appends the tokens of `other` that this one lacks, up to its id `rows`, in their order.
  void add_tokens_of(const TokenizerEditor& other, uint64_t rows, Diagnostics& diagnostics);

  // Appends a token that is matched as it is written, unless there is one already.
  void add_token(const std::string& text);

  // Changes no file unless a token was added or taken away.
  void write(Checkpoint& model) &&;

 private:
  // A token of the tokenizer's model, which cuts the text between the added tokens.
  struct Piece {
    uint64_t id;
    std::string text;
    double score = 0;
  };
  using Merge = std::pair<std::string, std::string>;

  void read_model();
  void read_added_tokens(const Checkpoint& model);
  Json spelling() const;
  std::string joined(const Merge& merge) const;
  uint64_t id_for(const std::string& text);
  void add(Json token);
  void write_model();
  void write_added_tokens(Checkpoint& model);

  std::string label_;
  Vocabulary vocabulary_;
  std::unordered_map<uint64_t, uint64_t> ids_;  // By the token's hash.
  Json main_;                                   // tokenizer.json, or an empty object.
  Json config_, special_tokens_;
  std::vector<Piece> pieces_;
  std::vector<Merge> merges_;
  std::map<uint64_t, Json> added_;  // By id, and without it.
  uint64_t kept_;                   // The ids from here on are new.
  bool is_changed_ = false, is_model_changed_ = false;
};

}  // namespace graftfs
