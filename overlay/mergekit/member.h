#pragma once

#include <unordered_set>

#include "overlay/mergekit/config.h"
#include "overlay/model/layout/family.h"
#include "overlay/model/layout/model_layout.h"
#include "overlay/model/merge/partner.h"

namespace graftfs {

// One model of a merge, loaded and with its adapter merged in.
class Member : public Partner {
 public:
  Member(const ModelReference& given, StepContext& context);

  // Counts the layers of a stack. MTP layers past the config's count are left out.
  uint64_t layer_count(std::string_view prefix) const;

  bool is_adapter() const;

  // Throws unless the two are of one family, with tensors of the same kinds.
  void check_fit(const Member& lead, StepContext& context) const;

  // Throws if the merge used some tensors of a layer, but had no place for another of them.
  void check_layers_are_whole(const std::unordered_set<const Tensor*>& used,
                              const Member& lead) const;

  const ModelReference& reference;

 private:
  // Filled on first use.
  mutable std::map<std::string, uint64_t, std::less<>> layer_counts_;
};

// Checkpoints of one model may or may not have buffers and MTP heads, since finetunes drop them.
inline bool may_be_missing(const ModelLayout& layout, std::string_view name) {
  return layout.is(name, Mark::Buffer) || layout.is_mtp(name);
}

}  // namespace graftfs
