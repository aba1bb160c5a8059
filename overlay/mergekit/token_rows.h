#pragma once

// Brings the embeddings and heads of a merge's models to one vocabulary.

#include "overlay/mergekit/places.h"
#include "overlay/model/tokenizer.h"

namespace graftfs {

// What the merges of one plan share.
struct MergePool {
  ReductionPool reductions;
  Tokenizers tokenizers;
  std::map<Digest, DataPtr> tables;  // Reordered tables can be large: a segment for each token.
};

bool has_row_for_each_token(const Member& member, const std::string& name, const Tensor& tensor);

// Checks a merge that maps no rows. Throws if over a tenth of the ids stand for other tokens in
// `member` than in `lead`, and warns if fewer do.
void check_same_tokens(const Member& lead, const Member& member, Tokenizers& tokenizers,
                       StepContext& context);

class TokenRows {
 public:
  // Gives `model` the chosen tokenizer, with its size and special tokens.
  TokenRows(const TokenizerChoice& choice, const Members& members, MergePool& pool,
            Checkpoint& model, StepContext& context);

  uint64_t size() const { return round_up(tokens_, choice_.pad_to_multiple_of); }

  // Reorders the rows of each source's table to match the chosen vocabulary. The tables must have
  // one dtype, and rows of one shape.
  void align(const TensorPlace& place, std::vector<Tensor>& tables) const;

 private:
  const Vocabulary& vocabulary_of(size_t member) const;
  Segment chosen_row(const TokenSource& token, const std::string& name, const Tensor& like) const;

  const TokenizerChoice& choice_;
  const Members& members_;
  MergePool& pool_;
  StepContext& context_;
  const Vocabulary* vocabulary_;
  uint64_t tokens_;
  std::map<uint64_t, const TokenSource*> chosen_;  // By id.
};

}  // namespace graftfs
