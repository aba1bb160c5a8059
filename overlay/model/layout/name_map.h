#pragma once

// A loader renames, cuts, joins and stacks the tensors that it reads. This translates stored names
// into a loader's, and back.

#include "overlay/model/layout/family.h"
#include "overlay/tensor/tensor.h"

namespace graftfs {

class ModelLayout;

// The module of a head that a checkpoint does not store, unless the table knows better.
inline constexpr std::string_view kUsualHead = "lm_head";

// llama.cpp calls a layer a block.
inline constexpr std::string_view kBlockPrefix = "blk";

// Translates a stored name into a loader's.
class NameMap {
 public:
  // A stack of experts, and which of the projections in it a weight is.
  struct StackPlace {
    std::string stack;
    size_t place;
  };

  // A tensor of GGUF, and what must be done to the stored one to make it.
  struct GgufName {
    std::string name;
    std::vector<std::string_view> transforms;
  };

  explicit NameMap(const ModelLayout& layout) : layout_(layout) {}

  // Returns transformers' name for the tensor, or for each part that it cuts the tensor into.
  Names in_memory(std::string_view name) const;

  // Returns the stacks that transformers may put an expert's weight in, the likelier first.
  std::vector<StackPlace> stacks_in_memory(std::string_view name) const;

  // Returns the name as a checkpoint of the backbone alone has it.
  std::string_view without_prefix(std::string_view name) const;

  // Returns the name with today's ending, if it has one of an older release.
  std::string modernized(std::string_view name) const;

  // Returns one name for all the stored names that transformers loads as the same tensor.
  std::string canonical(std::string_view name) const;

  // Lists the projections in a stack of experts, such as gate_proj and up_proj for gate_up_proj.
  Names projections(std::string_view stack) const;
  Names mlx_projections(std::string_view stack) const;

  // Returns mlx-lm's name for a projection of the experts in `holder`: `BLOCK.experts` or `BLOCK`.
  std::string mlx_stack(std::string_view holder, std::string_view projection) const;
  static bool is_mlx_stack(std::string_view name);

  // Returns the GGUF tensors that this one becomes. The result is null if llama.cpp does not need
  // the tensor, and empty if it has no place for it.
  std::optional<std::vector<GgufName>> in_gguf(std::string_view name) const;

  // Returns the module that a server fuses the weight into, such as a layer's `qkv_proj`.
  std::optional<std::string> fused_matrix(std::string_view name) const;

  // Names the weights that a server runs with one scheme: a fused matrix, or a layer's experts.
  std::optional<std::string> fused_layer(std::string_view name, const Tensor& tensor) const;

  // Loaders match a quantization config against their own names for a linear layer. These return
  // the names that differ from the stored one.
  Names modules_in_memory(std::string_view name, const Tensor& tensor) const;
  Names modules_in_sglang(std::string_view name, const Tensor& tensor) const;

  // Returns the aliases that a config should list. SGLang's count only in a view that is for it.
  Names module_aliases(std::string_view name, const Tensor& tensor) const;

 private:
  std::string_view usual_projection(std::string_view leaf) const;

  const ModelLayout& layout_;
};

// Applies the rule that one section of a table's entry has for the name, or else for its module.
std::vector<NameMap::GgufName> by_gguf_rule(const Json& family, const char* section,
                                            std::string name, std::string_view lead);

enum class Naming : uint8_t { Memory, Mlx, LlamaCpp };

// Stored rows that a loader's tensor is made of.
struct StoredRows {
  Names tensors;  // One, or one for each expert.
  bool per_expert = false;
  // If loading cuts the tensor, the names of all its parts, and which of them this is.
  Names parts = {};
  size_t part = 0;
};

// Translates a loader's name back into stored names. A rule cannot be inverted without knowing
// which tensors a checkpoint has, so this translates each of them forwards.
class NameIndex {
 public:
  // `unstored` are the names of tied tensors that the model could be given.
  NameIndex(const Tensors& tensors, Names unstored, const ModelLayout& layout,
            std::initializer_list<Naming> namings);

  // Returns the stored rows of a loader's tensor, in the order it joins them. Empty if unknown.
  std::vector<StoredRows> find(const std::string& name) const;

  // Returns the stored name if exactly one whole tensor makes up `name`, and otherwise `name`.
  std::string whole(const std::string& name) const;

 private:
  void add(Naming naming, const std::string& name, bool is_stack);
  void add_expert(const std::string& name, const std::string& stack, size_t place);
  void add_parts(const std::string& name, const Names& parts);
  std::vector<StoredRows> find_exactly(const std::string& name) const;

  const Tensors& tensors_;
  Names unstored_;
  const ModelLayout& layout_;
  std::map<std::string, std::vector<StoredRows>> rows_;
};

}  // namespace graftfs
