#pragma once

// What goes with a tensor of a GGUF model: its scales, and the keys that list it by name.

#include "overlay/dialect/gguf/gguf_model.h"
#include "overlay/dialect/rotations.h"

namespace graftfs {

// Whether the weight is in a block with Gemma 4's router, which scales each expert's output.
bool has_router_factors(const Tensors& tensors, std::string_view weight);

// Returns the endings, such as ".scale", of the tensors that scale this weight.
Names scale_endings(const Tensors& tensors, const std::string& weight);

// Whether it has one of the block types, or FP8.
bool holds_gguf_codes(const Tensor& tensor);

// Whether join_gguf_scales made it.
bool has_joined_scales(const Tensor& tensor);

// Makes general.file_type say that all weights are decoded, or what it said before they were.
void settle_file_type(Checkpoint& model);

// Returns the weights that are stored with a Hadamard rotation, which decoding does not undo.
Names rotated_tensors(const GgufModel& gguf);

// Returns the fused form of a weight, or its parts, which llama.cpp does not take beside it.
Names rival_names(std::string_view name);

// Lists each moved tensor in the keys that list it in `source`, and in no other.
void carry_listed_names(GgufModel& gguf, const GgufModel& source,
                        const std::vector<Renaming>& moves, Diagnostics& diagnostics);

// Removes the names of tensors that are gone from those keys.
void settle_listed_names(Checkpoint& model);

// Writes the keys by which llama.cpp rotates the input of the tensors in `rotated`.
void write_rotations(Checkpoint& model, const Rotations& rotations, const Names& rotated,
                     Diagnostics& diagnostics);

}  // namespace graftfs
