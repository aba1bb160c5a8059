#pragma once

// Makes the tokenizer of a merge that has `tokenizer` or `tokenizer_source`.

#include "overlay/mergekit/places.h"
#include "overlay/model/tokenizer.h"

namespace graftfs {

struct MergedTokenizer {
  const Vocabulary* vocabulary;
  uint64_t own_rows;  // The ids from here on had no row in the model whose tokenizer it was.
};

// What the merges of one plan know of their tokenizers.
struct TokenizerPool : Tokenizers {
  struct Edited {
    decltype(Checkpoint::files) files;
    Diagnostics diagnostics;
  };

  std::map<Digest, Edited> edited;
};

// A model that was saved without a tokenizer uses the base's.
const Vocabulary& vocabulary_of_member(const Members& members, size_t member, Tokenizers& pool);

std::optional<uint64_t> id_of_token(const Vocabulary& vocabulary, std::string_view token);

// Gives `model` that tokenizer, and the ids of its special tokens.
MergedTokenizer merge_tokenizers(const TokenizerChoice& choice, const Members& members,
                                 TokenizerPool& pool, Checkpoint& model, StepContext& context);

}  // namespace graftfs
