#pragma once

// A table lists the weights that a loader reads wrongly once they are quantized. `quantize` leaves
// them alone where it can, and a finished view is checked against the same table.

#include <span>
#include <string>
#include <vector>

#include "overlay/model/layout/model_layout.h"

namespace graftfs {

// Weights that differ only in their numbers. A large model has many weights of few kinds.
struct WeightKind {
  const Tensors::value_type* first;
  uint64_t count;
};

// Returns the kinds in the order of their first names. The weights of a kind share a format and a
// shape, and either all or none of them are in an MTP head.
std::vector<WeightKind> kinds_of_weights(const Tensors& tensors, const ModelLayout& layout);

struct LoaderLimit {
  // What `quantize` does about it. With `for`, it skips whatever that loader needs plain.
  enum class Remedy : uint8_t {
    Skip,
    SkipIfFew,    // Skipping many would make the view worthless to the other loaders.
    SkipIfAsked,  // Only with `for`.
    Decode,       // The config tells transformers to decode the weights as it loads them.
    None
  };

  std::vector<Loader> loaders;
  std::vector<std::string_view> schemes;  // Empty for all that the loaders read.
  bool (*applies)(const ModelLayout& layout, std::string_view name);
  Remedy remedy;
  std::string_view cause;
  std::string_view way_out = {};  // The advice, if it is not to skip the weights.
  std::optional<Setting> unless_groups_divide = {};

  // Whether the remedy is to leave the weights plain.
  bool is_avoided(const ModelLayout& layout) const {
    return remedy != Remedy::None && remedy != Remedy::Decode &&
           (remedy != Remedy::SkipIfAsked || layout.loader());
  }

  bool concerns(const ModelLayout& layout, std::string_view scheme, uint64_t group_size) const;

  // Whether a weight, as it is quantized, runs into the limit.
  bool is_hit(const ModelLayout& layout, std::string_view name, const Tensor& tensor) const;
};

std::span<const LoaderLimit> loader_limits();

// Sets or clears `dequantize` in a compressed-tensors config, as the limits of transformers need.
void update_decoding_flag(Json& config, const Tensors& tensors, const ModelLayout& layout);
bool has_decoding_flag(const Json& config);

// compressed-tensors decodes weights in a hook on the model's call, which sentence-transformers
// goes around. So its models need `dequantize`, which misreads a weight that loading cuts or joins.
bool is_for_sentence_transformers(const Checkpoint& model);
bool is_quantized_and_converted(const ModelLayout& layout, std::string_view name,
                                const Tensor& tensor);

// Sets `dequantize` for such a model, if transformers can follow it.
void follow_sentence_modules(Checkpoint& model);

// Reports what some loaders get wrong in a safetensors model that others may read correctly.
void check_loaders(const Checkpoint& model, const ModelLayout& layout, Diagnostics& diagnostics);

}  // namespace graftfs
