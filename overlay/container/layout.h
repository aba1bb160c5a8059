#pragma once

#include "overlay/container/container.h"

namespace graftfs {

struct Layout {
  std::vector<ViewFilePtr> files;   // Sorted by path.
  std::vector<std::string> hidden;  // Weights in other forms, left out.
};

// The weights in their container, and the other files that belong with them.
Layout lay_out(const Checkpoint& checkpoint, const OutputOptions& output);

}  // namespace graftfs
