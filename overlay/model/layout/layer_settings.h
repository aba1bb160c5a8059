#pragma once

// Updates a model's settings for a new order of layers.

#include <cstdint>
#include <string>
#include <vector>

#include "overlay/model/layout/stacks.h"

namespace graftfs {

struct LayerOrder {
  std::vector<uint64_t> sources;  // The old number of each new layer.
  uint64_t old_count;
  uint64_t trailing;  // Layers past the old count, which follow the last.

  // Returns the new numbers of each old layer below `old_count`.
  std::vector<std::vector<uint64_t>> places() const;
  bool changes_nothing() const;
};

// Updates the layer count, and every setting that is indexed by layer, in the model's JSON files.
// Returns whether a setting gives the layers their kinds, even if it could not be updated.
bool reorder_layer_settings(Checkpoint& model, const ModelLayout& layout, const LayerStack& stack,
                            const LayerOrder& order, Diagnostics& diagnostics);

// Returns one layer's entry from each per-layer list that the config has or implies.
Json settings_of_layer(const ModelLayout& layout, uint64_t layer, uint64_t count);

}  // namespace graftfs
