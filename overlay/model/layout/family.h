#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "overlay/model/pattern.h"

namespace graftfs {

// A mark is a fact about a tensor. The architecture table lists name patterns for each.
enum class Mark : uint8_t {
  Norm,
  InputEmbedding,
  OutputHead,
  OtherHead,  // An output head that does not have one of the usual names.
  TaskHead,
  Embedding,
  Projection,  // Not an embedding, whatever else its name says.
  Router,
  Tower,  // The first group of a pattern is the tower's module.
  Mtp,
  Linear,          // Cancels the marks above and the next two. Only recipes give it.
  Bare,            // A matrix of a module that is not a linear layer.
  Transposed,      // Stored as [inputs, outputs].
  KnownLinear,     // A linear layer whose name suggests otherwise.
  StackedExperts,  // Applies only to a tensor with three axes.
  Shared,          // Several layers use it, and one stores it.
  Converted,       // transformers cuts, joins or permutes it as it loads.
  Permuted,        // That conversion moves more than whole runs of rows.
  LosesScales,     // transformers renames it, but not its scales.
  ReadAtStart,     // transformers reads its `weight` while it builds the model.
  SeesImages,      // Outside the language model, though its name is no tower's.
  PlainInServers,
  LatentUp,       // Loaders take it apart for latent attention.
  Narrow,         // Has fewer rows than a block of FP8.
  SglangDecoder,  // SGLang calls this MTP layer `model.decoder`.
  MlxPlain,
  MlxEightBits,  // mlx_lm.convert gives it 8 bits in every scheme.
  MlxShifted,    // A norm that mlx-lm leaves unshifted once the experts are stacked.
  ByLayer,       // Outside the stack, with a block of rows for each layer.
  ByLayerColumns,
  FirstLayerOnly,
  ByExpert,         // Applies only to a tensor with a row for each expert.
  ByExpertAndMore,  // Has further rows after the experts' rows.
  ByExpertColumns,
  ExpertBlocks,   // Has a block of rows for each expert.
  ExpertNumbers,  // Its values are the numbers of experts.
  InMtp,          // These four also match the prefix of a stack, or a key of the config.
  InVision,
  InAudio,
  InEncoder,
  Buffer,        // Loaders compute it themselves.
  Spare,         // Checkpoints often lack it, and the model answers the same.
  BeforeLayers,  // The input goes through it before the first layer.
  TokenRows,     // Applies only to a tensor with a row for each token.
  TokenColumns,
  MergekitProjector,  // These four are the modules of a mergekit config.
  MergekitVision,
  MergekitEncoder,
  MergekitShared,
};

// A trait is a yes-or-no fact about a whole family.
enum class Trait : uint8_t {
  TiedByDefault,
  TieScalesOutput,     // The tie flag does more than tie the head.
  CountsOtherwise,     // The config's count of layers is not the length of any list.
  PeriodsHaveOffsets,  // Layer i is the odd one if i % period == offset. Zamba's keys differ.
  NumbersHybrids,      // The nth hybrid layer uses the nth adapter of a shared block.
  NeedsNoAttention,    // transformers generates even if no layer has attention.
  OneExpertIsDense,    // Loaders build no router and no list for a single expert.
  StacksExperts,       // transformers stacks the experts as it loads.
  StoresMoreExperts,   // One list holds the experts for text and then those for images.
  ReadsOnlyStacks,
  ExpertsStayPlain,
  InterleavesExperts,  // The rows of gate and up alternate in a stack.
  TransformersMixesDtypes,
  MlxNeedsStacks,
  MlxKeepsLatent,
  MlxReadsPacked,
  MlxReadsPeriod,  // mlx-lm goes by the period of full attention, and ignores `layer_types`.
  SglangSkipsMxfp4,
  SglangQuantizesMtp,
};

// Configs spell these settings in several ways. The table lists the keys of each.
enum class Setting : uint8_t {
  Layers,
  EncoderLayers,
  DecoderLayers,
  TowerLayers,
  MtpLayers,
  Experts,
  ChosenExperts,
  ExpertGroups,
  ChosenGroups,
  HiddenSize,
  LatentHeadSize,
  VocabularySize,
  SpecialTokens,
  TieFlag,
  EncoderDecoder,
  Dtype,
};

using Names = std::vector<std::string>;

template <typename Value>
using ByName = std::map<std::string, Value, std::less<>>;

// The first rule that matches gives a tensor's new name, or one for each of its parts.
struct NameRule {
  Pattern from;
  std::vector<Template> to;
};

// An entry of the architecture table, which is embedded from overlay/model/architectures/. Threads
// share it, and each mark's patterns are compiled once, by the first that asks for them.
class Family {
 public:
  // Throws for a key that the table does not have, or a value of the wrong kind.
  explicit Family(const Json& facts);

  const std::vector<Pattern>& patterns(Mark mark) const;
  bool marks(std::string_view name, Mark mark) const;
  bool has(Mark mark) const { return marks_.contains(mark); }

  std::set<Trait> traits;
  std::map<Setting, Names> keys;
  std::string like;    // The model_type that a recipe's model is like.
  std::string prefix;  // A backbone's names lack this prefix.
  std::vector<std::pair<std::string, std::string>> other_prefixes;  // Each with the usual one.
  ByName<std::string> older_endings;  // Each with the ending that transformers reads it as.
  Names wrappers;                     // The modules that trainers put around a model or its layers.
  std::vector<Names> ties;
  std::vector<std::pair<std::string, Names>> stacks;  // By the key that counts each.
  std::vector<NameRule> renames, mlx_renames;
  Names routers;  // The modules beside a layer's experts that have a row for each expert.
  ByName<Names> expert_parts, mlx_parts;                // The projections in each stack of experts.
  ByName<std::string> projection_synonyms, fused_into;  // By the leaf of a module.
  ByName<uint64_t> converts_into;       // The weights that transformers makes, and from how many.
  Json implied_lists = Json::object();  // The pattern that repeats where the config has no list.
  std::string depends_on_depth, last_layer_type;
  std::string output_scale;                // Its default follows the tie flag.
  uint64_t sglang_mtp_layer = UINT64_MAX;  // SGLang knows this MTP layer by its number.
  std::vector<Names> trained_settings;     // Settings that have several names.

 private:
  struct Patterns {
    Names texts;
    mutable std::once_flag once;
    mutable std::vector<Pattern> compiled;
  };

  void read_fact(const std::string& key, const Json& value);

  std::map<Mark, Patterns> marks_;
};

// Maps the table's model types and classes to the text of their derived facts, which may be empty.
const std::map<std::string_view, std::string_view>& table_entries();

bool is_known_family(std::string_view model_type);

// Returns the facts of the common decoder, extended for the model_type and then for the class.
const Family& find_family(std::string_view model_type, std::string_view model_class = {});

// Returns an entry of inventory.json, which inventory.h explains, or an empty object.
Json inventory_entry(std::string_view name);

// What the table says of llama.cpp is in gguf.json. A model_type's entry is a JSON merge patch,
// over the entry `*` and those that it is `like`.
//
//   architecture           llama.cpp's name for it. Older converters used `older_architecture`.
//   variants               Other entries, each with the settings that choose it. The name of one
//                          that is no model_type starts with ~.
//   defaults, derived      Settings that a config may leave out, and those that follow from others.
//   assumes                The values that a setting may have, since llama.cpp does not read it.
//   moot_at_one            For some of those, an expression at 1 of which any value will do.
//   u32, i32, f32, ...     Keys of that type, each with an expression over the settings.
//   by_layer               The same for lists, over `is_full`, `is_other` and `shares_kv` too.
//   unread                 Keys that change no answer.
//   rope                   The types of RoPE that it may have, each with a further patch.
//   kinds                  Which layers of a config without `layer_types` have full attention: the
//                          last of every `usual` or `from`, or those in the setting `numbers`.
//                          `zeros` is a setting that is read in place of `layer_types`.
//   period                 The same, with the `key` that says every how many. `list` is the key
//                          that may instead have a flag for each layer, and must if `reads_list`.
//   periods                The same, for architectures that graftfs only edits.
//   window_from            The first layer that `use_sliding_window` gives a window.
//   tensors, layer, mtp    By module: "NAME TRANSFORM..." for each tensor that it becomes.
//   biases                 The new names that may have one.
//   optional               Those that a block needs only if this key is above zero, or never.
//   doubled                Those that have the rows of a gate too.
//   head                   "tied" or "stored", if llama.cpp reads only such a head.
//   tokenizer              llama.cpp's own model for the family's tokenizer.
//   shown_tokens           Special tokens that llama.cpp's parser of answers must see.
//
// The other facts are about one family each, and are explained where they are read.
const Json& gguf_table();

// Throws if an entry of gguf.json has an unknown key.
void check_gguf_entry(const Json& entry);

// Returns the entry `*` of a table, patched by those that `key` is like, and then by its own.
Json merged_entry(const Json& table, std::string_view key);

// Returns a family's entry with its patches applied. It is empty if graftfs cannot convert it.
const Json& gguf_family(std::string_view model_type);
// Lists the model_types that have such an entry.
std::vector<std::string> gguf_model_types();

}  // namespace graftfs
