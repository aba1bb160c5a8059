#pragma once

// How a new order of layers changes a model's settings.

#include <cstdint>
#include <string>
#include <vector>

#include "overlay/model/layout/stacks.h"

namespace graftfs {

struct LayerOrder {
  std::vector<uint64_t> sources;  // The old number of each new layer.
  uint64_t old_count;
  uint64_t trailing;  // Layers past the old count, which follow the last.

  // The new numbers of each old layer below `old_count`.
  std::vector<std::vector<uint64_t>> places() const;
};

struct LayerRemarks {
  std::vector<std::string> notes;
  std::vector<std::string> warnings;  // Of settings that cannot describe the new order.
  bool kinds_followed = false;        // Whether a setting now gives layers other kinds than before.
};

// Updates the count, and every setting that is indexed by layer, in each JSON file that has some.
LayerRemarks reorder_layer_settings(Checkpoint& model, const Architecture& architecture,
                                    const LayerStack& stack, const LayerOrder& order);

}  // namespace graftfs
