#pragma once

// The registry of diagnostic codes. Scripts rely on the names, and `help codes` prints the table.

#include <algorithm>
#include <array>
#include <cstdint>
#include <string_view>

namespace graftfs {

enum class Severity : uint8_t {
  Note,     // Only `plan` shows it.
  Advice,   // A warning about a view that works, or that only some loaders get wrong.
  Warning,  // The view is broken, so --strict refuses it.
  Error     // The view is refused, unless it allows the code.
};

struct Code {
  std::string_view name;
  Severity severity;
  std::string_view meaning = {};
  bool is_allowable = false;  // It is a value of `allow`.
  bool fails_for = false;     // Any `for` refuses it, though it names no loader.

  bool operator==(const Code& other) const { return name == other.name; }
};

namespace code {

inline constexpr auto kAll = [] {
  using enum Severity;
  constexpr bool kAllowable = true, kFailsFor = true;
  return std::to_array<Code>({
      {"broken-result", Severity::Error,
       "The config or a GGUF's keys cannot describe what `layers` or `experts` made, or integer "
       "tensors of a merge differ",
       kAllowable},
      {"layer-depth", Severity::Error,
       "The family's layers compute with their own depth, so one that moves computes differently",
       kAllowable},
      {"one-rank", Severity::Error, "The source is one rank's part of a distributed checkpoint",
       kAllowable},
      {"unmerged-adapter", Severity::Error,
       "An adapter in the model's folder or checkpoint would be lost, or applied twice",
       kAllowable},
      {"adapter-factors", Severity::Error,
       "An adapter would be quantized, blended or merged factor by factor", kAllowable},
      {"zero-scale", Severity::Error, "An adapter's own scale is 0", kAllowable},
      {"task-head", Severity::Error,
       "The class of an adapter's task is unknown, or a part of its head was never saved",
       kAllowable},
      {"token-rows", Severity::Error, "A token would have no row, or the row of another token",
       kAllowable},
      {"end-token", Severity::Error, "Generation would not stop at one of the model's end tokens",
       kAllowable},
      {"tokenizer-structure", Severity::Error,
       "llama.cpp would cut text into other tokens, or a union would join tokenizers of different "
       "kinds",
       kAllowable},
      {"unknown-pre-tokenizer", Severity::Error,
       "The tokenizer cuts text in a way that has no known name in llama.cpp", kAllowable},
      {"ignored-setting", Severity::Error,
       "llama.cpp does not read a setting, or a source was saved with other settings than its base "
       "has",
       kAllowable},
      {"lost-module", Severity::Error,
       "A part of a sentence-transformers model would be lost, or weights that the base has no "
       "place for",
       kAllowable},
      {"rotated-weights", Severity::Error,
       "Weights have a Hadamard rotation that the view cannot describe", kAllowable},
      {"weight-shape", Warning,
       "A weight has another shape than the config implies. A training checkpoint is always "
       "refused for this",
       kAllowable, kFailsFor},
      {"layer-count", Warning, "No list of layers is as long as the config says"},
      {"layer-gap", Warning, "A number is missing among the layers"},
      {"layer-setting", Warning, "A GGUF's keys do not fit its blocks"},
      {"incomplete-layer", Warning, "A block of a GGUF lacks a weight that the others have"},
      {"missing-mtp", Warning, "The config counts MTP layers that are not there"},
      {"expert-count", Warning, "A layer has another number of experts than the config says"},
      {"expert-gap", Warning, "A number is missing among the experts"},
      {"router-size", Warning, "A router has more or fewer rows than its layer has experts"},
      {"vocabulary-size", Warning,
       "The embedding or the head has another number of rows than the config says"},
      {"special-token", Warning,
       "A step cut a special token out of the vocabulary, or a new `general.name` changes how "
       "llama.cpp "
       "treats it"},
      {"tied-head", Warning,
       "The tie flag is off and there is no head, or it is on and the head differs from the "
       "embedding"},
      {"norm-convention", Warning,
       "An MTP head was grafted between MLX's form, whose norms hold 1 + w, and the usual one"},
      {"quantization-config", Warning, "A weight contradicts the quantization settings"},
      {"unmatched-pattern", Warning, "One pattern of a list matches nothing"},
      {"unreadable-config", Warning, "`config.json` is not a JSON object"},
      {"lfs-pointer", Warning, "A file that loaders need is only a Git LFS pointer"},
      {"stale-index", Warning, "A source's index does not describe its shards"},
      {"unread-file", Warning,
       "A file of a source is left out, or a mean passes over a checkpoint that is not whole"},
      {"unread-mapping", Warning, "A PyTorch file has tensors outside the mapping that was taken"},
      {"missing-weights", Advice,
       "Weights that the config implies are absent or have other names. After `keep` this is a "
       "note",
       kAllowable, kFailsFor},
      {"token-count", Advice, "A step left the tokenizer with more tokens than the model has rows",
       kAllowable, kFailsFor},
      {"loader-misreads", Advice, "Some loaders are known to misread the view", kAllowable},
      {"wrong-loader", Advice,
       "The loader that `--for` names does not read this container or scheme. It is always "
       "refused"},
      {"unused-weights", Advice, "A layer has weights that the config gives no place"},
      {"unknown-family", Advice,
       "A step had to guess, since graftfs does not know the `model_type`"},
      {"little-quantized", Advice, "A scheme left most of the weights alone"},
      {"expert-groups", Advice,
       "The experts that stay do not fill the router's groups, so routing by groups is switched "
       "off"},
      {"untied-head", Advice, "The head was untied, and some loaders may ignore it"},
      {"configs-differ", Advice, "Models that meet in a view have different settings"},
      {"tokenizers-differ", Advice, "Tokenizers or chat templates that meet in a view disagree"},
      {"unmerged-weights", Advice, "A blend, a merge or an adapter has weights that are left out"},
      {"rounded-change", Advice, "`quantize: same` rounds changed weights to fewer than 8 bits"},
      {"mlx-left-out", Advice, "MLX's form lacks a model's towers or a router's bias"},
      {"long-context", Advice, "llama.cpp answers differently past some length of text"},
      {"unpublished-files", Advice,
       "A folder with a card leaves out files that no loader is known to read"},
      {"no-effect", Advice, "A key, a filter or a file changes nothing"},
      {"unchecked-head", Note,
       "A tied head is stored too, and headers cannot show whether it equals the embedding"},
      {"ranks-differ", Note,
       "The ranks have different running statistics, and the view has those of rank 0"},
      {"stale-files", Note, "The view keeps files that describe its source, such as a model card"},
      {"step-note", Note, "A step says what it did"},
      {"left-alone", Note, "A step passed over some tensors"},
      {"no-imatrix-entry", Note, "The imatrix lacks some weights"},
  });
}();

// A name that the table lacks does not compile.
constexpr Code named(std::string_view name) { return *std::ranges::find(kAll, name, &Code::name); }

inline constexpr Code kBrokenResult = named("broken-result"), kLayerDepth = named("layer-depth"),
                      kOneRank = named("one-rank"), kUnmergedAdapter = named("unmerged-adapter"),
                      kAdapterFactors = named("adapter-factors"), kZeroScale = named("zero-scale"),
                      kTaskHead = named("task-head"), kTokenRows = named("token-rows"),
                      kEndToken = named("end-token"),
                      kTokenizerStructure = named("tokenizer-structure"),
                      kUnknownPreTokenizer = named("unknown-pre-tokenizer"),
                      kIgnoredSetting = named("ignored-setting"),
                      kLostModule = named("lost-module"),
                      kRotatedWeights = named("rotated-weights"),
                      kWeightShape = named("weight-shape"), kLayerCount = named("layer-count"),
                      kLayerGap = named("layer-gap"), kLayerSetting = named("layer-setting"),
                      kIncompleteLayer = named("incomplete-layer"),
                      kMissingMtp = named("missing-mtp"), kExpertCount = named("expert-count"),
                      kExpertGap = named("expert-gap"), kRouterSize = named("router-size"),
                      kVocabularySize = named("vocabulary-size"),
                      kSpecialToken = named("special-token"), kTiedHead = named("tied-head"),
                      kNormConvention = named("norm-convention"),
                      kQuantizationConfig = named("quantization-config"),
                      kUnmatchedPattern = named("unmatched-pattern"),
                      kUnreadableConfig = named("unreadable-config"),
                      kLfsPointer = named("lfs-pointer"), kStaleIndex = named("stale-index"),
                      kUnreadFile = named("unread-file"), kUnreadMapping = named("unread-mapping"),
                      kMissingWeights = named("missing-weights"),
                      kTokenCount = named("token-count"),
                      kLoaderMisreads = named("loader-misreads"),
                      kWrongLoader = named("wrong-loader"),
                      kUnusedWeights = named("unused-weights"),
                      kUnknownFamily = named("unknown-family"),
                      kLittleQuantized = named("little-quantized"),
                      kExpertGroups = named("expert-groups"), kUntiedHead = named("untied-head"),
                      kConfigsDiffer = named("configs-differ"),
                      kTokenizersDiffer = named("tokenizers-differ"),
                      kUnmergedWeights = named("unmerged-weights"),
                      kRoundedChange = named("rounded-change"), kMlxLeftOut = named("mlx-left-out"),
                      kLongContext = named("long-context"),
                      kUnpublishedFiles = named("unpublished-files"),
                      kNoEffect = named("no-effect"), kUncheckedHead = named("unchecked-head"),
                      kRanksDiffer = named("ranks-differ"), kStaleFiles = named("stale-files"),
                      kStepNote = named("step-note"), kLeftAlone = named("left-alone"),
                      kNoImatrixEntry = named("no-imatrix-entry");

}  // namespace code
}  // namespace graftfs
