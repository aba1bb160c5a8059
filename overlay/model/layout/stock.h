#pragma once

#include "overlay/model/layout/inventory.h"

namespace graftfs {

// Tensors of one layer that the inventory implies and the model lacks.
struct Shortage {
  const ImpliedTensor* implied;
  uint64_t layer;
  uint64_t count = 1;  // More than one, where a list in the layer lacks several.
  uint64_t entry = 0;  // The first place in that list.

  std::string name() const;
};

// How a model's tensors differ from its inventory.
struct Stock {
  using Entry = const Tensors::value_type*;

  std::vector<Shortage> missing;
  std::vector<std::pair<Entry, const ImpliedTensor*>> misshapen;
  std::vector<Entry> strangers;   // The inventory has no such names.
  std::vector<Entry> unmeasured;  // Those whose shape the inventory lacks.
  std::vector<Entry> unused;      // Weights of a layer that a loader has no place for.
};

// How far a model may stray from the form that transformers saves.
struct Leeway {
  bool has_own_names = false;  // Its loader is not transformers' own code.
  bool is_packed = false;      // A method of quantization may have replaced its weights.
};

Stock take_stock(const Tensors& tensors, const ModelLayout& layout, const Inventory& inventory,
                 const Leeway& leeway);

bool fits(const Shape& shape, const ImpliedTensor& implied);

}  // namespace graftfs
