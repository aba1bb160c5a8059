#pragma once

// A trainer saves bare tensors, under its own names and in its own dtypes. These make them a model.

#include "overlay/recipe/context.h"

namespace graftfs {

struct BaseOptions {
  std::optional<Dtype> dtype = {};  // Overrules the base's dtypes.
};

// Loads the base of `saved`. That of a GGUF need not have weights.
Checkpoint load_base_of(const Checkpoint& saved,
                        const std::function<Checkpoint(const LoadRequest&)>& load);

// Returns the weights of `saved` with the stored names, dtypes, config and other files of `base`.
// An adapter is merged. Of the base's weights it takes only whole parts that `saved` lacks.
Checkpoint show_as_base(Checkpoint saved, Checkpoint base, const BaseOptions& options,
                        Diagnostics& diagnostics);

// Does for a training checkpoint what its own config allows, and keeps its dtypes. `gets_base` says
// that a base will check the shapes later.
Checkpoint show_without_base(Checkpoint saved, bool gets_base, Diagnostics& diagnostics);

}  // namespace graftfs
