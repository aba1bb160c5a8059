#pragma once

#include <string>
#include <vector>

#include "overlay/model/layout/name_map.h"
#include "overlay/model/lora/adapter.h"
#include "overlay/model/lora/merge.h"

namespace graftfs {

// A pair of an adapter's factors, with the tensor that they change.
struct LoraTarget {
  const AdaptedModule* module;
  std::string name;                // The tensor's name in memory.
  std::string setting;             // What `rank_pattern` and `alpha_pattern` match.
  bool is_parameter;               // One of `target_parameters`.
  std::vector<StoredRows> stored;  // Empty if the model lacks it.
};

std::vector<LoraTarget> find_targets(const LoraAdapter& adapter, const NameIndex& index);

// Finds a tensor of the model. If it is missing, the error names the adapter's tensor, `user`.
Tensor& adapter_target(Tensors& tensors, const std::string& name, const NamedTensor& user);

// Decides which weights are stored as [inputs, outputs]. `fan_in_fan_out` alone cannot: PEFT sets
// it for each module by that module's class, and saves whatever the last one needed.
class LoraOrientation {
 public:
  LoraOrientation(const Tensors& model, const ModelLayout& layout, const LoraAdapter& adapter);

  // Throws if the weight fits its factors neither way.
  bool is_transposed(const std::string& name, const AdaptedModule& module) const;

 private:
  const Tensors& model_;
  const ModelLayout& layout_;
  bool fan_in_fan_out_;  // As declared, unless a weight's shape contradicts it.
};

// Merges factors into the stored tensors of their targets.
class TargetMerger {
 public:
  TargetMerger(Tensors& tensors, const ModelLayout& layout, const LoraAdapter& adapter,
               const std::vector<LoraTarget>& targets);

  // `scale` is the whole factor of B·A.
  void merge(const LoraTarget& target, float scale);

 private:
  struct Rows {
    uint64_t first, count;
  };

  Tensor& float_target(const std::string& name, const NamedTensor& user);
  void check_rank(const LoraTarget& target, uint64_t rank, uint64_t experts) const;
  Rows rows_of(const StoredRows& run, uint64_t stored_rows) const;
  void merge_matrix(const LoraTarget& target, LoraDelta delta);
  void merge_stacks(const LoraTarget& target, const LoraDelta& delta);

  Tensors& tensors_;
  const ModelLayout& layout_;
  const LoraAdapter& adapter_;
  const LoraOrientation orientation_;
  std::map<std::string, uint64_t> outputs_;  // The rows of each part of a tensor that loading cuts.
};

}  // namespace graftfs
