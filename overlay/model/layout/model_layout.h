#pragma once

#include <bitset>
#include <unordered_map>

#include "overlay/model/checkpoint.h"
#include "overlay/model/layout/name_map.h"

namespace graftfs {

// The part of a model that a tensor or a stack of layers belongs to.
enum class Part : uint8_t { Decoder, Encoder, Vision, Audio, OtherTower, Mtp };

// A setting that a config gives.
struct Declared {
  std::string section, key;
  const Json* value;

  std::string path() const { return path_in(section, key); }
  static std::string path_in(std::string_view section, std::string_view key);
};

// Returns the paths of the objects that describe the language model. The top, "", comes first.
Names language_sections(const Json& config);

// Returns the object at a path from language_sections().
Json& section_at(Json& config, const std::string& section);
const Json& section_at(const Json& config, const std::string& section);

// Returns the first of the config's `architectures`, or "".
std::string declared_class(const Json& config);

// Returns a key's value from the first language section that has it, or null.
const Json* find_setting(const Json& config, std::string_view key);

// What is known of one model: the table's entry for its config, under the recipe's `architecture`.
// Its stacks, experts and ties depend on tensors that steps change, so stacks.h, experts.h and
// ties.h find them when they are needed. It remembers answers, so one thread uses it at a time.
class ModelLayout {
 public:
  explicit ModelLayout(const Checkpoint& model);
  ModelLayout(const ModelLayout&) = delete;
  ModelLayout& operator=(const ModelLayout&) = delete;

  const Family& family() const { return *family_; }
  const Family* overrides() const { return overrides_.get(); }
  NameMap names() const { return NameMap(*this); }
  std::optional<Loader> loader() const { return loader_; }

  // Returns the config's model_type, unless the recipe's `like` overrides it.
  const std::string& model_type() const { return model_type_; }

  std::string model_class() const { return declared_class(config_); }

  // Whether the table or the recipe describes this model.
  bool is_described() const { return known_ || overrides_; }

  // Whether the model has a model_type that neither the table nor the recipe describes.
  bool is_guessed() const { return !is_described() && !model_type_.empty(); }

  // Reports what graftfs guessed, if is_guessed().
  void report_guess(std::string_view what, Diagnostics& diagnostics) const;

  // The config is empty if it is missing or unreadable.
  const Json& config() const { return config_; }
  const Names& keys(Setting setting) const { return family_->keys.at(setting); }

  // Returns every value that the language model has for a setting, by key and then from the top.
  std::vector<Declared> declared(Setting setting) const;

  // Prefers the values in nested sections, since the top level may describe something else.
  std::vector<Declared> innermost(Setting setting) const;

  // Returns the first declared value, or JSON null.
  const Json& value(Setting setting) const;
  std::optional<uint64_t> count(Setting setting) const;

  // A quicker without_numbers(). The result is valid until the next question about a name.
  const std::string& kind_of(std::string_view name) const { return *find_kind(name).text; }

  bool has(Trait trait) const { return family_->traits.contains(trait); }
  bool is(std::string_view name, Mark mark) const;
  bool is_embedding(std::string_view name) const;
  bool is_output_head(std::string_view name) const;

  // Whether it is an output head or a classifier, under a usual name on disk or in memory.
  bool is_head(std::string_view name) const;

  // Whether transformers builds an nn.Linear for a matrix.
  bool is_linear(std::string_view name) const;

  // Layers past the config's count are MTP layers too.
  bool is_mtp(std::string_view name) const;

  // `name` may also be a key of the config.
  Part part_of(std::string_view name) const;
  Part part_of_stack(std::string_view prefix) const;

  // Returns the module of the vision or audio tower that holds the tensor, or "".
  std::string tower_of(std::string_view name) const;

  bool is_encoder_decoder() const { return is_encoder_decoder_; }

  // Returns false if the config's class is a backbone or a classifier, and null if it is unclear.
  std::optional<bool> predicts_tokens() const;

  // Whether it is an embedding or a head with a row for each token that the config counts.
  bool spans_vocabulary(const Tensors::value_type& entry) const;

 private:
  // What the table says of the names that differ only in their numbers.
  struct KindAnswers {
    const std::string* text = nullptr;     // With the numbers set to 0.
    std::vector<std::string_view> pieces;  // What lies before, between and after the numbers.
    std::bitset<static_cast<size_t>(Mark::MergekitShared) + 1> known, values;
    KindAnswers* next = nullptr;  // The kind that was last asked about after this one.

    bool includes(std::string_view name) const;
  };

  KindAnswers& find_kind(std::string_view name) const;
  bool table_says(std::string_view name, Mark mark) const;

  Json config_;
  std::optional<Loader> loader_;
  std::string model_type_;
  bool known_ = false, is_encoder_decoder_ = false;
  uint64_t layer_count_ = 0;
  const Family* family_;
  std::shared_ptr<const Family> overrides_;

  // Keyed by their text. A large model has many tensors of few kinds.
  mutable std::unordered_map<std::string, KindAnswers> kinds_;
  mutable std::string last_name_;
  mutable KindAnswers* last_kind_ = nullptr;
};

// Whether it is a tower or an MTP head.
constexpr bool is_beside_language_model(Part part) { return part > Part::Encoder; }

// Whether the tensor is a `.weight` with two axes.
bool is_matrix(std::string_view name, const Tensor& tensor);

// Whether the weight is stored as [inputs, outputs] for a Conv1D. Null if its siblings do not tell.
std::optional<bool> is_conv1d(const Tensors& tensors, std::string_view name);

// Sets the config's vocabulary size, and reports each special token that then lies outside it.
void set_vocabulary_size(Checkpoint& model, uint64_t size, Diagnostics& diagnostics);

// Gives `model` the ids of the special tokens that the config of `source` has.
void take_special_tokens(const ModelLayout& source, Checkpoint& model);

// Sets the name of the dtype wherever the config states one.
void declare_dtype(Checkpoint& model, std::string_view dtype, bool even_if_absent);

}  // namespace graftfs
