#pragma once

// Finds the slice that each tensor of a merge comes from.

#include <deque>

#include "overlay/mergekit/member.h"
#include "overlay/model/names.h"

namespace graftfs {

using Members = std::deque<Member>;  // In the order of MergeConfig::models.

struct TensorPlace {
  const MergeModule* module;
  const MergeSlice* slice;
  double depth;                    // From 0 to 1, for gradients.
  std::vector<std::string> names;  // The tensor's name in each source of the slice.
};

class TensorPlaces {
 public:
  // Gives `model`, a copy of the first member, the layers of the slices and a config to match.
  TensorPlaces(const MergeConfig& config, const Members& members, Checkpoint& model,
               StepContext& context);

  // Locates a tensor of that model. Throws if the sources' layer counts do not allow it.
  TensorPlace find(std::string_view name) const;

 private:
  struct Layer {
    const MergeSlice* slice;
    uint64_t offset;
  };

  struct SlicedStack {
    std::vector<std::string> prefixes;
    std::vector<Layer> layers;
  };

  const MergeModule& module_of(std::string_view name) const;
  std::optional<std::string> stack_prefix(const MergeModule& module) const;
  uint64_t like_layer(const SliceSource& source, uint64_t layer, const std::string& prefix) const;
  void slice_stack(const MergeModule& module, Checkpoint& model, StepContext& context);
  TensorPlace in_sliced_stack(const MergeModule& module, const NumberedName& name) const;
  void check_depths(const MergeSlice& slice, const NumberedName& name) const;

  const MergeConfig& config_;
  const Members& members_;
  std::map<const MergeModule*, SlicedStack> stacks_;
};

}  // namespace graftfs
