#pragma once

#include "overlay/checkpoint.h"
#include "overlay/layout/view_file.h"
#include "overlay/recipe/recipe.h"

namespace graftfs {

struct Layout {
  std::vector<ViewFilePtr> files;   // Sorted by path.
  std::vector<std::string> hidden;  // Weights in other forms, left out.
};

Layout lay_out(const Checkpoint& checkpoint, const OutputOptions& output);

}  // namespace graftfs
