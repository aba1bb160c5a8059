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

// From a stored name to a loader's.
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

  // What transformers calls the tensor, or each of the parts that it cuts it into.
  Names in_memory(std::string_view name) const;

  // The stacks that transformers may put an expert's weight in, the likelier first.
  std::vector<StackPlace> stacks_in_memory(std::string_view name) const;

  // As in a checkpoint of the backbone alone.
  std::string_view without_prefix(std::string_view name) const;

  // The same for all the names that transformers loads as one tensor.
  std::string canonical(std::string_view name) const;

  // The projections in a stack of experts, such as gate_proj and up_proj for gate_up_proj.
  Names projections(std::string_view stack) const;
  Names mlx_projections(std::string_view stack) const;

  // What mlx-lm calls a projection of the experts in `holder`, which is `BLOCK.experts` or `BLOCK`.
  std::string mlx_stack(std::string_view holder, std::string_view projection) const;
  static bool is_mlx_stack(std::string_view name);

  // Null for a tensor that llama.cpp does without, and empty for one that has no place there.
  std::optional<std::vector<GgufName>> in_gguf(std::string_view name) const;

  // The module that a server joins the weight into, such as a layer's `qkv_proj`.
  std::optional<std::string> fused_matrix(std::string_view name) const;

  // The same for the weights that a server runs with one scheme, which a layer's experts are too.
  std::optional<std::string> fused_layer(std::string_view name, const Tensor& tensor) const;

  // Loaders match a quantization config against their own names for a linear layer. These give
  // those that differ from the stored name.
  Names modules_in_memory(std::string_view name, const Tensor& tensor) const;
  Names modules_in_sglang(std::string_view name, const Tensor& tensor) const;

  // Those that a config should list, with SGLang's only in a view that is for it.
  Names module_aliases(std::string_view name, const Tensor& tensor) const;

 private:
  std::string_view usual_projection(std::string_view leaf) const;

  const ModelLayout& layout_;
};

enum class Naming : uint8_t { Memory, Mlx, LlamaCpp };

// Stored rows that a loader's tensor is made of.
struct StoredRows {
  Names tensors;  // One, or one for each expert.
  bool per_expert = false;
  // If loading cuts the tensor, the names of all its parts, and which of them this is.
  Names parts = {};
  size_t part = 0;
};

// From a loader's name back to the stored ones. A rule cannot be inverted without knowing which
// tensors a checkpoint has, so this translates each of them forwards.
class NameIndex {
 public:
  // `unstored` are the names of tied tensors that the model could be given.
  NameIndex(const Tensors& tensors, Names unstored, const ModelLayout& layout,
            std::initializer_list<Naming> namings);

  // Several, if loading joins them along the rows. None, if no loader has such a tensor.
  std::vector<StoredRows> find(const std::string& name) const;

  // The stored name, if one tensor is all of it and no more. Otherwise it is the name itself.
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
