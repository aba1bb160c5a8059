#pragma once

#include <map>

#include "overlay/dialect/dialect.h"
#include "overlay/dialect/gguf/gguf_model.h"
#include "overlay/model/checkpoint.h"

namespace graftfs {

// A language model's settings under one spelling, whichever version of transformers saved them:
// `text_config` is lifted, RoPE's are "rope.NAME" and "local_rope.NAME", those of the first entry
// of `per_layer_config` are "full.NAME", and defaults are filled in.
class ModelSettings {
 public:
  // `family` is an entry of gguf_family.
  ModelSettings(const Json& config, const Json& family);

  // Returns JSON null if the setting is absent.
  const Json& find(std::string_view name) const;

  void set(const std::string& name, Json value) { values_[name] = std::move(value); }

  // Evaluates an expression such as "a | b * 2 | null" from left to right, and returns the first
  // choice whose settings are all present. Throws if there is none. The operators are + - * / // ^
  // < and ==. "#a" is the length of a list, and "a if b" is absent unless b is set and not 0.
  Json evaluate(std::string_view expression) const;

  // These throw unless the value is above zero.
  double number(std::string_view expression) const;
  uint64_t count(std::string_view expression) const;

 private:
  void add(std::string_view prefix, const Json& values);
  Json term(std::string_view word) const;
  Json evaluate_choice(std::string_view choice) const;

  std::map<std::string, Json, std::less<>> values_;
};

// Returns the table's entry for a model, which may be a variant of that for its model_type.
const Json& gguf_entry_for(const ModelLayout& layout);

// Reports the settings that have another value than `family` assumes.
void check_assumptions(const Json& family, const ModelSettings& settings, Diagnostics& diagnostics);

// Writes the keys that `family` lists under their types.
void write_listed_keys(const Json& family, const ModelSettings& settings, GgufModel& gguf);

// Writes the keys that say how the layers differ, and refuses an order that llama.cpp would
// misread.
void write_layer_kinds(const Json& family, const ModelLayout& layout, const ModelSettings& settings,
                       GgufModel& gguf, Diagnostics& diagnostics);

// Returns a setting's value for a message.
std::string one_line(const Json& value);

struct TransformContext {
  const ModelSettings& settings;
  const GgufModel& gguf;
};

// Applies the transform that the architecture table calls `name`. Throws for a block type, unless
// the transform keeps its blocks.
Tensor transformed(std::string_view name, const Tensor& tensor, const TransformContext& context);

// Whether the transform, and so its inverse, moves only rows or whole blocks of this dtype.
bool keeps_blocks(std::string_view name, Dtype dtype, const TransformContext& context);

// Returns the tensor that became `parts`, which are one for each of its `targets`.
Tensor untransformed(const std::vector<NameMap::GgufName>& targets, std::vector<Tensor> parts,
                     const TransformContext& context);

class BlockMover;

// Adds the tensors of `source` to `result`, which has its keys already. Without a mover, quantized
// weights are decoded.
void add_converted_tensors(const Checkpoint& source, const ModelLayout& layout,
                           const ModelSettings& settings, BlockMover* mover, Checkpoint& result,
                           Diagnostics& diagnostics);

// Adds the tensors and keys of a scaled RoPE that have to be computed.
void add_rope_factors(const Json& family, const ModelSettings& settings, Checkpoint& model);

// Sets general.name for a conversion of `source`.
void set_model_name(const Checkpoint& source, bool strips_like_phi3, GgufModel& gguf);

// Returns what a conversion makes of the config alone: keys, and the factors of RoPE.
Checkpoint settings_for_llama_cpp(const Checkpoint& model, const ModelLayout& layout);

// These are Dialect::counterpart, to_base and merge_adapter for llama.cpp.
Counterpart gguf_counterpart(const Checkpoint& model, const Checkpoint& other);
Checkpoint gguf_to_base(const Checkpoint& model, const Checkpoint& base, std::optional<Dtype> dtype,
                        Diagnostics& diagnostics);
void merge_into_gguf(Checkpoint& model, const Checkpoint& adapter, const AdapterMerge& merge,
                     Diagnostics& diagnostics);

// Refuses a base whose config the keys of the GGUF `model` contradict.
void check_base_settings(const Checkpoint& model, const Checkpoint& base, const ModelLayout& layout,
                         Diagnostics& diagnostics);

// Compares the tokenizer that `view` has from its base with the keys. It gains their end tokens,
// and their chat template if it has none.
void settle_base_tokens(const Checkpoint& model, Checkpoint& view, Diagnostics& diagnostics);

// Reports where the tokenizer's files beside a GGUF say something else than its keys.
void report_ignored_tokenizer(const Checkpoint& model, Diagnostics& diagnostics);

// Gives a GGUF model the vocabulary, special tokens and chat templates of a merged adapter.
// `config` describes the merged model.
void follow_adapter_tokens(Checkpoint& model, const Checkpoint& adapter, const Json& config,
                           bool is_resized, Diagnostics& diagnostics);

inline constexpr std::string_view kPoolingKey = "pooling_type";
inline constexpr std::string_view kEmbeddingConfigFile = "embedding_config.json";

// Adds an embedding model's pooling and dense layers, and reports what GGUF cannot hold.
void add_embedding_modules(const Checkpoint& source, Checkpoint& result, Diagnostics& diagnostics);

// Whether a conversion takes settings from a file of this name, beside the config and tokenizer.
bool changes_answers(std::string_view file);

struct TokenizerKeys {
  GgufKeys keys;
  mode_t mode = 0444;
  bool unknown_pre = false;  // If set, `keys` lacks kPreTokenizerKey.
  // Whether the tokenizer has Phi-3's special tokens, and strips the spaces beside added tokens.
  bool strips_like_phi3 = false;
  Diagnostics diagnostics;
};

// Returns the keys for the vocabulary, the special tokens and the chat templates. Consecutive views
// with the same tokenizer share their memory.
TokenizerKeys tokenizer_keys(const Checkpoint& model, const ModelSettings& settings);

}  // namespace graftfs
