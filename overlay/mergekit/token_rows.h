#pragma once

// Brings the embeddings and heads of a merge's models to one vocabulary.

#include "overlay/mergekit/merged_tokenizer.h"

namespace graftfs {

// What the merges of one plan share.
struct MergePool {
  ReductionPool reductions;
  TokenizerPool tokenizers;
  std::map<Digest, DataPtr> tables;  // Reordered tables can be large: a segment for each token.
};

bool has_row_for_each_token(const Member& member, const std::string& name, const Tensor& tensor);

class TokenRows {
 public:
  // Gives `model` the chosen tokenizer, with its size and special tokens.
  TokenRows(const TokenizerChoice& choice, const Members& members, MergePool& pool,
            Checkpoint& model, StepContext& context);

  uint64_t size() const { return round_up(tokens(), choice_.pad_to_multiple_of); }

  // Reorders the rows of each source's table to match the chosen vocabulary. The tables must have
  // one dtype, and rows of one shape.
  void align(const TensorPlace& place, std::vector<Tensor>& tables) const;

 private:
  uint64_t tokens() const { return tokenizer_.vocabulary->size(); }
  const std::vector<TokenRun>& runs_in(size_t member, const Tensor& table) const;
  const Tensor* table_like(size_t member, const std::string& name, const Tensor& like) const;
  Segment rows_from_elsewhere(const std::string& name, const Tensor& like, uint64_t first,
                              uint64_t count, uint64_t& unknown) const;
  Segment chosen_row(const TokenSource& token, const std::string& name, const Tensor& like) const;

  const TokenizerChoice& choice_;
  const Members& members_;
  MergePool& pool_;
  StepContext& context_;
  MergedTokenizer tokenizer_;
  std::map<uint64_t, const TokenSource*> chosen_;  // By id.
};

}  // namespace graftfs
