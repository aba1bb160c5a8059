#pragma once

// Reads enough of a tokenizer's files to tell which token each row of an embedding stands for.

#include "overlay/model/checkpoint.h"

namespace graftfs {

inline constexpr uint64_t kMaxTokens = 4'000'000;

bool is_tokenizer_file(std::string_view name);

// Returns the tokenizer's default chat template, or "".
std::string chat_template_of(const Checkpoint& model);

// A 64-bit hash of each token by its id, and 0 for an id that has none.
using Vocabulary = std::vector<uint64_t>;
uint64_t token_hash(std::string_view token);

// Consecutive ids of one vocabulary, which are consecutive in another or all missing from it.
struct TokenRun {
  uint64_t id, count;
  std::optional<uint64_t> other_id;
};

// Reads each tokenizer of a plan once, and compares each pair once.
class Tokenizers {
 public:
  // Returns null if the model has no tokenizer.json, vocab.json or vocab.txt.
  const Vocabulary* vocabulary_of(const Checkpoint& model);

  // Maps all ids of `own` to `other`. Ids of `other` from `other_rows` on count as missing.
  const std::vector<TokenRun>& runs(const Vocabulary& own, const Vocabulary& other,
                                    uint64_t other_rows);

 private:
  std::map<Digest, const Vocabulary*> by_identity_;
  std::map<Digest, Vocabulary> by_content_;
  std::map<std::tuple<const Vocabulary*, const Vocabulary*, uint64_t>, std::vector<TokenRun>> runs_;
};

}  // namespace graftfs
