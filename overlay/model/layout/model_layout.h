#pragma once

#include <bitset>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>
#include "overlay/model/checkpoint.h"
#include "overlay/model/layout/family.h"
#include "overlay/model/names.h"

namespace graftfs {

// What is known of one model's modules: the table's entry for its config, under the recipe's own
// `architecture`. It remembers answers, so one thread uses it at a time.
class Architecture {
 public:
  explicit Architecture(const Checkpoint& model);
  Architecture(const Architecture&) = delete;
  Architecture& operator=(const Architecture&) = delete;

  // Empty if the model has none, or one that cannot be read.
  const Json& config() const { return config_; }
  // The config's, or the one that the recipe says it is like.
  const std::string& model_type() const { return model_type_; }
  std::optional<Loader> loader() const { return loader_; }
  // Whether the table or the recipe speaks of this model.
  bool is_described() const { return known_ || overrides_; }
  // For a model_type that the table lacks, a warning that graftfs guessed this.
  std::optional<std::string> guess(std::string_view what) const;

  // Null if the table has no such fact for the model.
  const Json& fact(std::string_view key) const;
  bool has(std::string_view flag) const { return fact(flag) == true; }

  bool is(std::string_view name, Mark mark) const;
  bool is_embedding(std::string_view name) const;
  bool is_output_head(std::string_view name) const;
  // Layers past the config's count predict further tokens too.
  bool is_mtp(std::string_view name) const;
  // The module that puts the tensor in a vision or audio tower, or "".
  std::string tower_of(std::string_view name) const;
  // The module that servers join this one into, such as `qkv_proj`. Empty if there is none.
  std::string_view fused_leaf(std::string_view module) const;

  // What transformers calls a stored tensor, or each of the parts that it cuts it into.
  std::vector<std::string> memory_names(std::string_view name) const;
  // The same for a stack of experts in mlx-lm, given its usual name under `switch_mlp`.
  std::string mlx_name(std::string_view name) const;
  // "model." or the like, which a backbone's checkpoint lacks.
  const std::string& base_prefix() const { return base_prefix_; }
  // False if the config's class is a backbone or a classifier.
  bool predicts_tokens() const;

 private:
  struct Answers {
    std::bitset<kMarkKeys.size()> known, values;
  };

  bool table_says(std::string_view name, Mark mark) const;

  Json config_;
  std::optional<Loader> loader_;
  std::string model_type_, base_prefix_;
  bool known_ = false;
  uint64_t layer_count_ = 0;
  std::shared_ptr<const Family> family_, overrides_;
  // By the name with its numbers as 0, since a large model has many tensors of few kinds.
  mutable std::unordered_map<std::string, Answers> answers_;
  mutable std::string last_name_;
  mutable Answers* last_answers_ = nullptr;
};

// An output head or a classifier, under one of the usual names in a file or in memory.
bool is_head(const Architecture& architecture, std::string_view name);
// A `.weight` with two axes.
bool is_matrix(std::string_view name, const Tensor& tensor);
// Whether transformers builds an nn.Linear for a matrix.
bool is_linear(const Architecture& architecture, std::string_view name);
// The weights of many experts along a first axis.
bool is_stacked_experts(const Architecture& architecture, std::string_view name,
                        const Tensor& tensor);
// One expert's weight, or a stack of them.
bool is_routed_expert(std::string_view name);
// The projections in a stack of experts, such as gate_proj and up_proj for gate_up_proj.
std::vector<std::string> projections_in(const Architecture& architecture, std::string_view name);

// The module that a server joins the weight into, such as a layer's `qkv_proj`.
std::optional<std::string> fused_matrix_of(const Architecture& architecture, std::string_view name);
// Equal for the weights that a server runs with one scheme: a fused matrix, or all routed
// experts of a layer.
std::optional<std::string> fused_layer_of(const Architecture& architecture, std::string_view name,
                                          const Tensor& tensor);

// Whether it is an embedding or a head with as many rows as the config's `vocab_size`.
bool spans_vocabulary(const Architecture& architecture, const Tensors::value_type& entry);

// Returns a warning for each special token that then lies outside.
std::vector<std::string> set_vocabulary_size(Checkpoint& model, uint64_t size);

}  // namespace graftfs
