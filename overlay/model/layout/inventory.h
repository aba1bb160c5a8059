#pragma once

// An inventory lists the tensors that a config implies. inventory.json has an entry for each
// family, under its model_type or, for a further class of that type, under the class:
//
//   class, model_type   Whom it describes.
//   parts               Each as [entry, prefix, section of the config, model_type of that section].
//                       The first has the heads. The model_type is given only if it may vary.
//   kin                 The classes with the same backbone, each with the weight of its head, or
//   "". ignored             Patterns of further names that transformers knows.
//
// A part's entry is a JSON merge patch over the one that it is `like`. Its values are expressions,
// which expression.h explains, and a `#` in a name is a place in a list:
//
//   NAME                The shape, or [shape, condition]. `*` is any shape, and `?` any side.
//   LIST.#.             The length of the list.
//   assumes             Unless this holds, nothing is known but the ranks.
//
// Tensors with the same condition come and go together, even where it is unknown. The condition `?`
// is that of an optional tensor, and one that starts with `?m` that of a form which only a loaded
// model has.

#include <functional>

#include "overlay/model/layout/model_layout.h"

namespace graftfs {

using Side = std::optional<uint64_t>;  // Null if it is unknown.

struct ImpliedTensor {
  std::string name;
  std::optional<std::vector<Side>> shape;
  std::vector<Side> lengths;  // Of the list at each `#`. The first is that of the layers.
  std::string group;          // Empty if the tensor is optional.
  // Returns null if the config does not say.
  std::function<std::optional<bool>(uint64_t layer)> is_needed;
  bool is_in_memory = false;
  bool is_for_text = true;  // False for a tower and its projector.
};

// It refers to the layout's config.
struct Inventory {
  std::string model_class;
  std::vector<ImpliedTensor> tensors;
  std::vector<Pattern> ignored;
};

// Returns null unless the table knows the config's class.
std::optional<Inventory> find_inventory(const ModelLayout& layout, bool needs_heads);

}  // namespace graftfs
