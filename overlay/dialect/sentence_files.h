#pragma once

// sentence-transformers runs the modules that modules.json lists, such as pooling and dense layers.
// Each has a folder, and the prompts are in a file at the top.

#include "overlay/model/checkpoint.h"

namespace graftfs {

// Gives the model each module and setting that `given` has, whole, and drops the modules that are
// no longer listed. Returns how many files it took.
size_t take_sentence_files(Checkpoint& model, const Checkpoint& given);

// Reports each listed module that needs files and has none.
void report_modules_without_files(const Checkpoint& model, Diagnostics& diagnostics);

}  // namespace graftfs
