#pragma once

// What graftfs knows of llama.cpp's projectors is in mmproj.json. Its entries have the form of
// those in gguf.json, which family.h explains, with these differences:
//
//   architecture   The projector's type. Its architecture is always `clip`.
//   defaults       By their paths in config.json, or in the image processor's after "processor.".
//   aliases        Further paths that an expression may name.
//   towers         The prefixes that the rules leave out of names. The first that fits wins.
//   unused         The prefix of a module that the model never runs.
//   blocks         The list of modules that `layer` describes.
//   deepstack      The rules for a merger that takes the output of a block.
//   types          The types that a module's weight may have. The first stands in for any other.
//   sides, shapes  The shape of each module's weight, in expressions over the keys.
//   swaps_ffn      llama.cpp swaps ffn_up and ffn_down if the rows of ffn_down are as long as the
//                  tower is wide, since older converters confused the two.

#include "overlay/dialect/gguf/gguf_model.h"

namespace graftfs {

inline constexpr std::string_view kProjectorTypeKey = "projector_type",
                                  kProjectorBlocksKey = "vision.block_count",
                                  kDeepstackKey = "vision.is_deepstack_layers";

// Returns each family's entry with its patches applied, by model_type.
const ByName<Json>& projector_families();

// Returns an entry for the projector's type, or null.
const Json* projector_family(const GgufModel& gguf);

// A tensor of a tower, by its name after the tower's prefix, and what it becomes.
struct TowerTensor {
  std::string name;
  std::vector<NameMap::GgufName> targets;
};

// Lists all that a tower has. `deepstack` has the block that each further merger reads.
std::vector<TowerTensor> tower_tensors(const Json& family, uint64_t blocks,
                                       const std::vector<uint64_t>& deepstack);

// Returns the name by which `types` and `shapes` know a tensor of a projector.
std::string_view projector_module(std::string_view name);

// Reports the tensors that a projector of this family lacks, or that contradict its keys.
void check_tower(const Checkpoint& projector, const Json& family, Diagnostics& diagnostics);

}  // namespace graftfs
