#pragma once

// A tokenizer is several files, some of which overrule others, so it is replaced as a set.

#include "overlay/model/checkpoint.h"
#include "overlay/model/layout/model_layout.h"
#include "overlay/model/tokenizer.h"

namespace graftfs {

bool is_template_file(std::string_view name);
Names tokenizer_file_names(const Checkpoint& model);

// Gives a diagnostic the `files` step that takes these files of `saved`, and so withdraws it. They
// lie in one folder.
void point_to_files(Diagnostic& diagnostic, const Checkpoint& saved, const Names& names);

// Compares the tokenizer's files in `given`, which may be only some of a tokenizer, with a model's.
class TokenizerChange {
 public:
  // It keeps both references, and the model's tokenizer must not change before apply().
  TokenizerChange(Checkpoint& model, const Checkpoint& given);

  bool changes_vocabulary() const { return changes_vocabulary_; }
  bool changes_template() const { return changes_template_; }

  // `role` is a key such as "eos_token".
  bool changes_token(std::string_view role) const;

  // Returns the number of tokens if there are more than before, and than the embedding has rows.
  std::optional<uint64_t> count_past_rows() const;

  // Gives the model the files, drops those of its own that would overrule them, and keeps the rest.
  void apply();

  // After apply(), and once the model has its final configs, makes generation stop at a new EOS.
  void follow_end_token(Diagnostics& diagnostics);

 private:
  void replace_vocabulary();
  void replace_settings();
  void replace_templates();

  Checkpoint& model_;
  const Checkpoint& given_;
  const Checkpoint old_;                // Only its files.
  Vocabulary old_tokens_, new_tokens_;  // Empty if unknown, or if their files are the same.
  bool changes_vocabulary_ = false, changes_template_ = false;
};

// Reports tokens that steps have left without a row.
void check_token_rows(const Checkpoint& model, const ModelLayout& layout, Diagnostics& diagnostics);

// Makes generation stop at the end tokens of the generation config in `given` too.
void take_end_tokens(Checkpoint& model, const Checkpoint& given);

// Returns the tokens of whichever files the model has. It is empty if graftfs cannot read them.
Vocabulary whole_vocabulary(const Checkpoint& model);

// Returns the text of the token that has a role such as "eos_token", or "".
std::string special_token_text(const Checkpoint& model, std::string_view role);

// Returns the id of the token that has a role such as "pad_token", if the files tell.
std::optional<uint64_t> special_token_id(const Checkpoint& model, std::string_view role);

}  // namespace graftfs
