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

  // Those that the config counts, and so no MTP layer after them.
  uint64_t layer_count(std::string_view prefix) const;

  // Throws unless the two are of one family, with tensors of the same kinds.
  void check_fit(const Member& lead, StepContext& context) const;
  // Throws if a merge has taken some tensors of one of its layers, and had no place for another.
  void check_layers_are_whole(const std::unordered_set<const Tensor*>& used,
                              const Member& lead) const;

  const ModelReference& reference;

 private:
  // It is filled when it is first needed.
  mutable std::map<std::string, uint64_t, std::less<>> layer_counts_;
};

// Whether checkpoints of one model differ in having it: a buffer, or an MTP head, which finetunes
// lose.
inline bool may_be_missing(const ModelLayout& layout, std::string_view name) {
  return layout.is(name, Mark::Buffer) || layout.is_mtp(name);
}

}  // namespace graftfs
