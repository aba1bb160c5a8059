#pragma once

// What a model's config says of one stack of layers, and how a new order changes it.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"

namespace graftfs {

enum class LayerStack : uint8_t { Decoder, Encoder, Vision, Audio, Mtp };

// Judges by the words of a prefix such as "model.visual.blocks".
LayerStack layer_stack_of(std::string_view prefix);

std::optional<uint64_t> declared_layer_count(const Json& config, LayerStack stack);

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
};

// Updates the count, and every setting that is indexed by layer.
LayerRemarks reorder_layer_settings(Json& config, LayerStack stack, const LayerOrder& order);

}  // namespace graftfs
