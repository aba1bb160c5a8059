#pragma once

#include "overlay/model/lora/merge.h"
#include "overlay/model/lora/orientation.h"
#include "overlay/model/lora/targets.h"

namespace graftfs {

// Merges factors into the stored tensors of their targets.
class TargetMerger {
 public:
  TargetMerger(Tensors& tensors, const Architecture& architecture, const LoraAdapter& adapter,
               const std::vector<LoraTarget>& targets);

  // `scale` is the whole factor of B·A.
  void merge(const LoraTarget& target, float scale);

 private:
  struct Rows {
    uint64_t first, count;
  };

  Tensor& float_target(const std::string& name, const NamedTensor& user);
  void check_rank(const LoraTarget& target, uint64_t rank, uint64_t experts) const;
  Rows rows_of(const Site& site, uint64_t stored_rows) const;
  void merge_matrix(const LoraTarget& target, LoraDelta delta);
  void merge_stacks(const LoraTarget& target, const LoraDelta& delta);

  Tensors& tensors_;
  const Architecture& architecture_;
  const LoraAdapter& adapter_;
  const LoraOrientation orientation_;
  std::map<std::string, uint64_t> outputs_;  // Of the parts of tensors that loading cuts.
};

}  // namespace graftfs
