#pragma once

#include "overlay/dialect/gguf/gguf_model.h"

namespace graftfs {

// Converts a model's vision tower to the GGUF that llama.cpp calls an mmproj.
Checkpoint converted_to_projector(Checkpoint model, const SchemeEntry& scheme,
                                  Diagnostics& diagnostics);

}  // namespace graftfs
