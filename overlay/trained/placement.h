#pragma once

// Finds where each saved tensor belongs among the tensors that a model stores.

#include "overlay/model/layout/ties.h"
#include "overlay/trained/held_lora.h"

namespace graftfs {

struct Placement {
  Tensors stored;    // By stored name. Their shapes and dtypes are not checked.
  Tensors unplaced;  // Without the buffers that loaders compute.
  HeldLora lora;
  std::optional<Error> ambiguity = {};  // Set if two models were saved side by side.
};

// Only the names and shapes of `wanted` count, and an absent tensor has an unknown shape.
Placement find_placement(const Checkpoint& saved, const Tensors& wanted, const Ties& ties,
                         const ModelLayout& layout);

// Whether it was read from DCP's safetensors, in which a missing last rank leaves no gap.
bool may_lack_last_rank(const Checkpoint& saved);

inline constexpr std::string_view kLastRankHint =
    "the files of the last ranks may be missing, which leaves no gap in DCP's safetensors";

}  // namespace graftfs
