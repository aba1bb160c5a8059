#pragma once

// The way back from what mlx_lm.convert wrote.

#include "overlay/model/checkpoint.h"

namespace graftfs {

// Gives the model the names, shapes, values and settings of transformers. It may lack its towers.
// Throws, naming MLX, unless the result is a whole language model of its config.
Checkpoint turned_back_from_mlx(Checkpoint model, Diagnostics& diagnostics);

// mlx-lm leaves out a model's towers. If it has none, this makes it a model of the class for text.
void narrow_mlx_to_text(Checkpoint& model, Diagnostics& diagnostics);

// Whether transformers has other names, shapes or values for some of the model's tensors.
bool differs_by_mlx(const Checkpoint& model);

// Some families compute with 1 + w, and mlx_lm.convert stores that sum where the Hub has w. This
// says whether the model has been through such changes, and is null if there is no telling.
std::optional<bool> has_mlx_values(const Checkpoint& model);

}  // namespace graftfs
