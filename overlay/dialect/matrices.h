#pragma once

// One matrix has different names in different forms of a model, and may lie alone or in a stack.
// This finds a matrix of one form in another.

#include "overlay/model/layout/model_layout.h"

namespace graftfs {

class MatrixIndex;

// The transform by which llama.cpp has a weight's columns in another order.
inline constexpr std::string_view kDealtColumns = "value_columns";

// A weight, a stack of experts, or the weights that such a stack would be made of.
struct MatrixSet {
  const MatrixIndex* index;
  std::string name;  // For experts that are stored apart, that of the first.
  bool is_apart;
  std::map<uint64_t, const Tensors::value_type*> members = {};  // By expert, or only at 0.
  bool is_transposed = false;                                   // Its last axis is the outputs'.
  // The modules that it is or becomes in any form, its own first.
  Names aliases = {};
  Names wholes = {};      // The tensors of GGUF that some converters fuse it into.
  bool is_dealt = false;  // Whether kDealtColumns applies to it.

  // These two are 0 for an absent tensor.
  uint64_t count() const;
  uint64_t columns(uint64_t place = 0) const;

  // Returns the tensor that holds a matrix, or null.
  const Tensors::value_type* holder(uint64_t place) const;

  bool has_gguf_name() const { return name.starts_with("blk."); }

  // Whether it is one of the two stacks that llama.cpp cuts the way up from latent attention into.
  // Each has a matrix for each head, and other inputs than the whole has.
  bool is_latent_part() const;
};

struct MatrixPlace {
  const MatrixSet* set;
  uint64_t place;
};

class MatrixIndex {
 public:
  // Keeps a reference to the tensors.
  explicit MatrixIndex(const Checkpoint& model);

  // Takes `tensors` for some that are named after the weights of the other's model.
  MatrixIndex(const Tensors& tensors, const MatrixIndex& other);

  MatrixIndex(const MatrixIndex&) = delete;
  MatrixIndex& operator=(const MatrixIndex&) = delete;

  const ModelLayout& layout() const { return *layout_; }
  const ByName<MatrixSet>& sets() const { return sets_; }

  // Returns where a tensor's matrix is, which is its first unless it is a stack.
  MatrixPlace locate(const std::string& tensor, uint64_t place) const;

  // Returns the sets that hold the matrices of a set of another index, the likeliest first.
  std::vector<const MatrixSet*> find(const MatrixSet& other) const;

 private:
  void add(const Tensors& tensors);
  void add_aliases(MatrixSet& set, const std::string& name) const;
  void list_aliases();

  std::shared_ptr<const ModelLayout> layout_;
  ByName<MatrixSet> sets_;
  ByName<std::vector<const MatrixSet*>> by_alias_, by_whole_;
};

// llama.cpp's dialect defines these two.

// Returns as much of a config as names and transforms need, from the keys of a GGUF model.
Json config_by_keys(const Checkpoint& model);

// Gives a matrix the order of columns that a dealt weight has in llama.cpp, or takes it back.
Tensor with_dealt_columns(const Tensor& matrix, const ModelLayout& layout, bool is_back);

}  // namespace graftfs
