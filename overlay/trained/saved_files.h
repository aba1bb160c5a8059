#pragma once

// A checkpoint may have been saved with a config and a tokenizer of its own, beside its base's.

#include "overlay/model/checkpoint.h"

namespace graftfs {

// Takes a training checkpoint's own tokenizer and end tokens where they differ. Reports any other
// saved file that would make `model` answer otherwise, and says how to take it.
void settle_saved_files(Checkpoint& model, const Checkpoint& saved, Diagnostics& diagnostics);

// Gives a model whose vocabulary was resized in training the saved tokenizer, or refuses it.
void take_resized_tokenizer(Checkpoint& model, const Checkpoint& saved, Diagnostics& diagnostics);

}  // namespace graftfs
