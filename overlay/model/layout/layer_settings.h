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

// Updates the count, and every setting that is indexed by layer, in each JSON file that has some.
// Returns whether a setting gives the layers their kinds, even one that could not follow.
bool reorder_layer_settings(Checkpoint& model, const ModelLayout& layout, const LayerStack& stack,
                            const LayerOrder& order, Diagnostics& diagnostics);

// The entry for one of `count` layers in each list of the config that has one for each, or implies
// it.
Json settings_of_layer(const ModelLayout& layout, uint64_t layer, uint64_t count);

}  // namespace graftfs
