#pragma once

#include "overlay/container/view_file.h"
#include "overlay/model/checkpoint.h"
#include "overlay/plan/recipe.h"

namespace graftfs {

struct Layout {
  std::vector<ViewFilePtr> files;   // Sorted by path.
  std::vector<std::string> hidden;  // Weights in other forms, left out.
};

Layout lay_out(const Checkpoint& checkpoint, const OutputOptions& output);

}  // namespace graftfs
