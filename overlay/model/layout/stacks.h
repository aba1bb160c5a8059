#pragma once

// Finds a model's stacks of layers, and where its config counts them.

#include <optional>
#include <string>
#include <vector>

#include "overlay/model/layout/model_layout.h"

namespace graftfs {

struct LayerStack {
  Part kind = Part::Decoder;
  // The text before the layer's number. Some models keep a layer's parts in several lists.
  std::vector<std::string> prefixes;
  // Dotted paths in the config: the objects that describe the stack, and the keys that count it or
  // should. The top has an empty path.
  std::vector<std::string> sections, count_keys;
  bool shares_section = false;  // Whether an encoder and a decoder share the section.
  std::optional<uint64_t> declared_count;
  // The counts, by path, that the config leaves out because they default to another stack's.
  std::map<std::string, uint64_t> implied_counts;
};

// Finds the stack with that prefix, or else the decoder's. It may be empty. Null if ambiguous.
std::optional<LayerStack> find_layer_stack(const Tensors& tensors, const ModelLayout& layout,
                                           const std::optional<std::string>& prefix);

// Returns advice such as "set `prefix` to one of model.layers, visual.blocks".
std::string prefix_choices(const Tensors& tensors);

}  // namespace graftfs
