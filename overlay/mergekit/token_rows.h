#pragma once

// Brings the embeddings and heads of a merge's models to one vocabulary.

#include "overlay/mergekit/places.h"
#include "overlay/model/tokenizer.h"

namespace graftfs {

// What the merges of one plan share.
struct MergePool {
  ReductionPool reductions;
  Tokenizers tokenizers;
  std::map<Digest, DataPtr> tables;  // In a new order, which may take a segment for each token.
};

// Whether the tensor has a row for each token of the model.
bool has_row_for_each_token(const Member& member, const std::string& name, const Tensor& tensor);

// For a merge that maps no rows. Throws if the ids of `member` mostly stand for other tokens than
// those of `lead`, and warns if a few do.
void check_same_tokens(const Member& lead, const Member& member, Tokenizers& tokenizers,
                       StepContext& context);

class TokenRows {
 public:
  // Gives `model` the chosen tokenizer, with its size and special tokens.
  TokenRows(const TokenizerChoice& choice, const Members& members, MergePool& pool,
            Checkpoint& model, StepContext& context);

  uint64_t size() const { return round_up(tokens_, choice_.pad_to_multiple_of); }
  // Replaces the table that each source of `place` has with one in the new order. They have one
  // dtype, and rows of one shape.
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
