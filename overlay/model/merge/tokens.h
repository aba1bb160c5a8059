#pragma once

// What `blend` and mergekit configs do about the tokenizers of their models.

#include "overlay/model/merge/partner.h"
#include "overlay/model/tokenizer.h"

namespace graftfs {

bool has_tokenizer_files(const Checkpoint& model);

// Gives `model` the tokenizer of `source`, if that has one, and its special tokens and defaults for
// generation. A model with the wrong end tokens never stops.
void take_tokenizer(const Checkpoint& source, Checkpoint& model);

// Checks a `table` whose rows are merged by their position. It is refused if over a tenth of the
// ids stand for other tokens in `partner` than in `lead`, and gets a warning if fewer do.
void check_same_tokens(const Checkpoint& lead, std::string_view lead_label, const Partner& partner,
                       std::string_view table, const std::string& place, Tokenizers& tokenizers,
                       Diagnostics& diagnostics);

}  // namespace graftfs
