#pragma once

#include "overlay/container/container.h"

namespace graftfs {

struct Layout {
  std::vector<ViewFilePtr> files;   // Sorted by path.
  std::vector<std::string> hidden;  // Weights in other forms, left out.
};

// The weights in their container, and the other files that belong with them. It takes the tensors
// out of the checkpoint.
Layout lay_out(Checkpoint& checkpoint, const OutputOptions& output, TensorPool& pool);

}  // namespace graftfs
