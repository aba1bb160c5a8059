#pragma once

#include <sys/types.h>

#include <set>

#include "codec/gguf_value.h"
#include "codec/scheme.h"
#include "overlay/model/layout/layer_settings.h"
#include "overlay/model/names.h"
#include "overlay/recipe/selection.h"

namespace graftfs {

inline constexpr std::string_view kPreTokenizerKey = "tokenizer.ggml.pre";
inline constexpr std::string_view kPaddingKey = "graftfs.padding";
inline constexpr std::string_view kGgufEmbedding = "token_embd.weight", kGgufHead = "output.weight";

// This is llama.cpp's own limit.
inline constexpr uint64_t kMaxGgufLayers = 512;

// Whether the key describes one file's layout, and not the model.
inline bool describes_gguf_file(std::string_view key) {
  return key == kPaddingKey || key.starts_with("split.");
}

// The types that the architecture table lists keys under.
inline constexpr std::array kListedGgufTypes{GgufType::U32, GgufType::I32, GgufType::F32,
                                             GgufType::Bool, GgufType::String};

// What a GGUF model has in place of a config and a tokenizer's files.
struct GgufModel {
  GgufKeys keys;
  mode_t mode = 0444;  // No wider than that of the files which the keys came from.
  // If set, the view is refused unless the recipe has named its pre-tokenizer.
  bool unknown_pre = false;
  // What steps removed that llama.cpp would do without in silence, such as a bias or the head.
  std::set<std::string> dropped = {};
  // What the upkeep after a step found. The check of the finished view reports it.
  Diagnostics unreported = {};
  // What general.file_type was before `dequantize`, for `quantize: same`.
  std::optional<GgufValue> quantized_file_type = {};

  std::string architecture() const;
  bool is_projector() const { return architecture() == "clip"; }

  // Returns the table's entry for the architecture, which is empty if it is unknown.
  const Json& family() const;

  // Prefixes `key` with the architecture, as in "llama.block_count".
  std::string own_key(std::string_view key) const;

  // These take a key without the architecture. An absent count is 0.
  uint64_t count(std::string_view key) const;
  void set_count(std::string_view key, uint64_t count);

  // Counts the blocks that are not MTP heads.
  uint64_t layers() const;

  // Returns the keys for reports. A long array is shown as its length and hash.
  Json summary() const;
};

// `model` must be in llama.cpp's dialect.
inline GgufModel& gguf_of(Checkpoint& model) { return std::any_cast<GgufModel&>(model.header); }
inline const GgufModel& gguf_of(const Checkpoint& model) {
  return std::any_cast<const GgufModel&>(model.header);
}

// This key says how many of the last blocks are MTP heads.
inline constexpr std::string_view kMtpBlocksKey = "nextn_predict_layers";

// Splits a name such as "blk.3.attn_q.weight" at its block number.
std::optional<NumberedName> block_of(std::string_view name);
bool is_mtp_block(const Tensors& tensors, uint64_t number);

// Converts a transformers model to llama.cpp's names, layout and keys. Matrices keep their dtypes.
// Throws, with the cause, if the model cannot be converted.
Checkpoint converted_for_llama_cpp(Checkpoint model, Diagnostics& diagnostics);

// These are Dialect::repack, join_scales and split_scales for llama.cpp.
Checkpoint repack_as_gguf(Checkpoint model, const Node& arguments, StepContext& context);
void join_gguf_scales(Tensors& tensors, const std::string& name);
void split_gguf_scales(Tensors& tensors);

// Returns false for the tensors that llama.cpp wants in F32: vectors, norms, routers, convolutions.
bool takes_part_in_mix(std::string_view name, const Tensor& tensor);

// Sets the keys of a view's `output.metadata`, and drops those that are null.
void edit_gguf_keys(const Node& metadata, GgufModel& gguf, StepContext& context);

// Reports where the keys and tensors are at odds, so that llama.cpp would not run the model.
void check_gguf(const Checkpoint& model, Diagnostics& diagnostics);

// Reports the weights that are missing, or have another shape than the keys give them.
void check_gguf_inventory(const Checkpoint& model, Diagnostics& diagnostics);

// Adds to `dropped` what the step that found `before` has removed.
void note_dropped(const TensorSnapshot& before, Checkpoint& model);

}  // namespace graftfs
