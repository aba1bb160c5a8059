#pragma once

// Turns the `each` of a view into the variables of its views.

#include "overlay/plan/watch.h"
#include "overlay/recipe/variables.h"
#include "overlay/source/journal.h"

namespace graftfs {

inline constexpr size_t kMaxViews = 1000;

struct Sweep {
  std::vector<Variables> combinations;  // The last name varies fastest.
  bool has_folders = false;
};

// A name that `settings` has takes its values from there. Patterns start at `base`.
Sweep read_sweep(const Node& each, const Variables& settings, const Path& base, Watched& watched,
                 Journal& journal);

}  // namespace graftfs
