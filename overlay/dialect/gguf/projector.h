#pragma once

#include "overlay/dialect/gguf/gguf_model.h"

namespace graftfs {

// Converts a model's vision tower to the GGUF that llama.cpp calls an mmproj, or gives such a GGUF
// other types. Throws unless the result is whole.
Checkpoint converted_to_projector(Checkpoint model, const SchemeEntry& scheme,
                                  Diagnostics& diagnostics);

// Reports the tensors that a projector lacks, or that contradict its keys.
void check_projector(const Checkpoint& model, Diagnostics& diagnostics);

}  // namespace graftfs
