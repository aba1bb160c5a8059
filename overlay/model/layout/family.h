#pragma once

// The entries of the architecture table, which is embedded from overlay/model/architectures/.

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>
#include "base/json.h"
#include "codec/gguf_value.h"
#include "overlay/model/pattern.h"

namespace graftfs {

// What the architecture table can say of a tensor. It lists patterns for each mark.
enum class Mark : uint8_t {
  Norm,
  InputEmbedding,
  OutputHead,
  OtherHead,  // An output head that does not have one of the usual names.
  TaskHead,
  Embedding,
  Projection,  // Is no embedding, whatever else its name says.
  Router,
  Tower,  // The first group of a pattern is the tower's module.
  Mtp,
  Linear,          // Cancels the marks above and the next two. Only recipes give it.
  Bare,            // A matrix of a module that is not a linear layer.
  Transposed,      // Stored as [inputs, outputs].
  SparedLinear,    // A linear layer whose name suggests otherwise.
  StackedExperts,  // If it has three axes.
  Shared,          // Several layers use it, and one stores it.
  Converted,       // transformers cuts, joins or permutes it as it loads.
  Permuted,        // That goes beyond whole runs of rows.
  LosesScales,     // transformers renames it, but not its scales.
  ReadAtStart,     // transformers reads its `weight` while it builds the model.
  SeesImages,      // Outside the language model, though its name is no tower's.
  PlainInServers,
  LatentUp,       // Loaders take it apart for latent attention.
  Narrow,         // Has fewer rows than a block of FP8.
  SglangDecoder,  // As an MTP layer, it is `model.decoder` to SGLang.
  MlxPlain,
  MlxEightBits,  // mlx_lm.convert gives it 8 bits in every scheme.
  MlxShifted,    // A norm that mlx-lm leaves unshifted once the experts are stacked.
  ByLayer,       // Outside the stack, with a block of rows for each layer.
  ByLayerColumns,
  FirstLayerOnly,
  ByExpert,         // If it has a row for each expert.
  ByExpertAndMore,  // Has further rows after those of the experts.
  ByExpertColumns,
  ExpertBlocks,   // Has a block of rows for each expert.
  ExpertNumbers,  // Its values are the numbers of experts.
};

// Their keys in the table, in the same order.
inline constexpr auto kMarkKeys = std::to_array<std::string_view>({"norm",
                                                                   "input_embedding",
                                                                   "output_head",
                                                                   "other_head",
                                                                   "task_head",
                                                                   "embedding",
                                                                   "projection",
                                                                   "router",
                                                                   "tower",
                                                                   "mtp",
                                                                   "linear",
                                                                   "bare",
                                                                   "transposed",
                                                                   "spared_linear",
                                                                   "stacked_experts",
                                                                   "shared",
                                                                   "converted",
                                                                   "permuted",
                                                                   "loses_scales",
                                                                   "read_at_start",
                                                                   "sees_images",
                                                                   "plain_in_servers",
                                                                   "latent_up",
                                                                   "narrow",
                                                                   "sglang_decoder",
                                                                   "mlx_plain",
                                                                   "mlx_eight_bits",
                                                                   "mlx_shifted",
                                                                   "by_layer",
                                                                   "by_layer_columns",
                                                                   "first_layer_only",
                                                                   "by_expert",
                                                                   "by_expert_and_more",
                                                                   "by_expert_columns",
                                                                   "expert_blocks",
                                                                   "expert_numbers"});
static_assert(kMarkKeys.size() == static_cast<size_t>(Mark::ExpertNumbers) + 1);

// The first rule that matches gives a tensor's new name, or one for each of its parts.
struct NameRule {
  Pattern from;
  std::vector<Template> to;
};

// Facts in the table's form, compiled.
struct Family {
  explicit Family(Json given);

  Json facts;
  std::array<std::vector<Pattern>, kMarkKeys.size()> marks;
  std::vector<NameRule> renames, mlx_renames;
  std::map<std::string, std::string, std::less<>> fused_into;  // By the leaf of a module.
};

bool is_known_family(std::string_view model_type);
// The common decoder, with what the table adds for the model_type and then for the class.
std::shared_ptr<const Family> find_family(std::string_view model_type,
                                          std::string_view model_class);

// The types that keys are listed under.
inline constexpr std::array kListedGgufTypes{GgufType::U32, GgufType::I32, GgufType::F32,
                                             GgufType::Bool, GgufType::String};

// Throws for a family that graftfs cannot convert.
Json gguf_family(std::string_view model_type);
// By llama.cpp's name. Empty for one that the table lacks.
Json gguf_family_called(std::string_view architecture);

// The type that llama.cpp reads a key as, if the table lists it. `key` lacks the architecture.
std::optional<GgufType> listed_gguf_type(std::string_view key);

}  // namespace graftfs
