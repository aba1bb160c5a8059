#pragma once

// Diagnostics are what graftfs reports about a view. Policy applies --strict, --for and --allow.

#include <array>
#include <map>
#include <optional>
#include <vector>

#include "base/error.h"

namespace graftfs {

enum class Loader : uint8_t { Transformers, Vllm, Sglang, MlxLm, LlamaCpp };

struct LoaderNames {
  Loader loader;
  std::string_view in_recipe;
  std::string_view in_message;  // With the version whose behaviour graftfs knows.
};

inline constexpr std::array<LoaderNames, 5> kLoaders{{
    {Loader::Transformers, "transformers", "transformers 5.27"},
    {Loader::Vllm, "vllm", "vLLM 0.36"},
    {Loader::Sglang, "sglang", "SGLang 1.0"},
    {Loader::MlxLm, "mlx-lm", "mlx-lm 0.32"},
    {Loader::LlamaCpp, "llama.cpp", "llama.cpp"},
}};

constexpr const LoaderNames& names_of(Loader loader) {
  return kLoaders.at(static_cast<size_t>(loader));
}

// Lists the loaders for a message, as in "vLLM 0.36 and SGLang 1.0".
std::string loaders_text(const std::vector<Loader>& loaders);

enum class Severity : uint8_t {
  Note,     // Only `plan` shows it.
  Advice,   // A warning about a view that works, or that only some loaders get wrong.
  Warning,  // The view is broken, so --strict refuses it.
  Error     // The view is refused, unless it allows the code.
};

struct Code {
  std::string_view name;
  Severity severity;
  bool fails_for = false;  // Any `for` refuses it, though it names no loader.

  bool operator==(const Code& other) const { return name == other.name; }
};

// Scripts rely on these names, and docs/diagnostics.md explains each.
namespace code {
inline constexpr Code kStepNote{"step-note", Severity::Note},
    kLeftAlone{"left-alone", Severity::Note}, kStaleFiles{"stale-files", Severity::Note},
    kUncheckedHead{"unchecked-head", Severity::Note};
inline constexpr Code kRanksDiffer{"ranks-differ", Severity::Note},
    kNoImatrixEntry{"no-imatrix-entry", Severity::Note};

inline constexpr Code kUnknownFamily{"unknown-family", Severity::Advice},
    kLoaderMisreads{"loader-misreads", Severity::Advice},
    kWrongLoader{"wrong-loader", Severity::Advice},
    kLittleQuantized{"little-quantized", Severity::Advice},
    kExpertGroups{"expert-groups", Severity::Advice}, kUntiedHead{"untied-head", Severity::Advice},
    kConfigsDiffer{"configs-differ", Severity::Advice},
    kTokenizersDiffer{"tokenizers-differ", Severity::Advice},
    kUnmergedWeights{"unmerged-weights", Severity::Advice},
    kMlxLeftOut{"mlx-left-out", Severity::Advice},
    kRoundedChange{"rounded-change", Severity::Advice}, kNoEffect{"no-effect", Severity::Advice},
    kLongContext{"long-context", Severity::Advice},
    kUnpublishedFiles{"unpublished-files", Severity::Advice};

inline constexpr Code kUnreadFile{"unread-file", Severity::Warning},
    kStaleIndex{"stale-index", Severity::Warning},
    kUnreadMapping{"unread-mapping", Severity::Warning},
    kLfsPointer{"lfs-pointer", Severity::Warning},
    kUnreadableConfig{"unreadable-config", Severity::Warning},
    kUnmatchedPattern{"unmatched-pattern", Severity::Warning},
    kLayerCount{"layer-count", Severity::Warning}, kLayerGap{"layer-gap", Severity::Warning},
    kLayerSetting{"layer-setting", Severity::Warning},
    kIncompleteLayer{"incomplete-layer", Severity::Warning},
    kMissingMtp{"missing-mtp", Severity::Warning}, kExpertCount{"expert-count", Severity::Warning},
    kExpertGap{"expert-gap", Severity::Warning}, kRouterSize{"router-size", Severity::Warning},
    kVocabularySize{"vocabulary-size", Severity::Warning},
    kSpecialToken{"special-token", Severity::Warning}, kTiedHead{"tied-head", Severity::Warning},
    kNormConvention{"norm-convention", Severity::Warning},
    kQuantizationConfig{"quantization-config", Severity::Warning};

// What the inventory finds.
inline constexpr Code kUnusedWeights{"unused-weights", Severity::Advice},
    kTokenCount{"token-count", Severity::Advice, true},
    kMissingWeights{"missing-weights", Severity::Advice, true},
    kWeightShape{"weight-shape", Severity::Warning, true};

inline constexpr Code kUnknownPreTokenizer{"unknown-pre-tokenizer", Severity::Error},
    kTokenizerStructure{"tokenizer-structure", Severity::Error},
    kEndToken{"end-token", Severity::Error}, kIgnoredSetting{"ignored-setting", Severity::Error},
    kLostModule{"lost-module", Severity::Error},
    kRotatedWeights{"rotated-weights", Severity::Error},
    kUnmergedAdapter{"unmerged-adapter", Severity::Error},
    kZeroScale{"zero-scale", Severity::Error}, kAdapterFactors{"adapter-factors", Severity::Error},
    kTaskHead{"task-head", Severity::Error}, kTokenRows{"token-rows", Severity::Error},
    kBrokenResult{"broken-result", Severity::Error}, kLayerDepth{"layer-depth", Severity::Error},
    kOneRank{"one-rank", Severity::Error};

// The values of `allow`.
inline constexpr std::array kAllowable{
    kUnknownPreTokenizer, kTokenizerStructure, kEndToken,      kIgnoredSetting, kLostModule,
    kRotatedWeights,      kUnmergedAdapter,    kZeroScale,     kAdapterFactors, kTaskHead,
    kTokenRows,           kBrokenResult,       kLayerDepth,    kOneRank,        kMissingWeights,
    kWeightShape,         kTokenCount,         kLoaderMisreads};
}  // namespace code

std::vector<std::string_view> allowable_codes();

struct Diagnostic {
  Code code;
  std::string text;  // In a message, it follows the names of `loaders`.
  std::string place = {};
  std::vector<Loader> loaders = {};  // Empty if it concerns every loader.
  WayOut way_out = {};
  std::vector<std::string> tensors = {};  // The tensors that were left alone.
  // The keys of the config that a later step may correct. An empty list stands for any.
  std::optional<std::vector<std::string>> settings = {};
  bool is_allowed = false;

  Diagnostic& at(std::string where);
  Diagnostic& concerning(std::vector<Loader> some);
  Diagnostic& mended_by(WayOut way);

  bool is_note() const { return code.severity == Severity::Note; }
  std::string message() const;
};

// Collects what sources, steps and checks report.
class Diagnostics {
 public:
  // The returned reference is valid until the next diagnostic is added.
  template <typename... Args>
  Diagnostic& report(const Code& code, fmt::format_string<Args...> format, Args&&... args) {
    return add({code, fmt::format(format, std::forward<Args>(args)...)});
  }

  Diagnostic& add(Diagnostic diagnostic) { return all.emplace_back(std::move(diagnostic)); }
  void add(const Diagnostics& more) { all.insert(all.end(), more.all.begin(), more.all.end()); }

  // Tensors that are left alone for the same reason share one diagnostic.
  void leave_alone(std::string tensor, const std::string& reason);

  std::vector<Diagnostic> all;

 private:
  std::map<std::string, size_t> by_reason_;
};

struct Policy {
  bool strict = false;
  std::optional<Loader> loader = {};      // The view's `for`.
  std::vector<std::string> allowed = {};  // The view's `allow`.

  // Drops repeats and what concerns only other loaders, and makes advice of what is allowed.
  // Returns the error, if the view is refused.
  std::optional<Error> apply(Diagnostics& diagnostics) const;
};

}  // namespace graftfs
