#pragma once

#include <unordered_set>

#include "overlay/mergekit/config.h"
#include "overlay/model/layout/stacks.h"
#include "overlay/model/layout/ties.h"

namespace graftfs {

// One model of a merge, loaded and with its adapter merged in.
class Member {
 public:
  Member(const ModelReference& given, StepContext& context);

  // Also under the name that another checkpoint of its family has, and through a tie.
  const Tensor* find(std::string_view name) const;
  // Whether `name` is one of several that this model's config makes one tensor.
  bool ties(std::string_view name) const;
  // Whether it also stores no tensor of its own for it.
  bool borrows(std::string_view name) const {
    return ties(name) && !model.tensors.contains(own_name(name));
  }
  // Those that the config counts, and so no MTP layer after them.
  uint64_t layer_count(std::string_view prefix) const;
  // The entry for that layer in each list of the config that has one for each, or implies it.
  Json layer_settings(std::string_view prefix, uint64_t layer) const;

  // Throws unless the two are of one family, with tensors of the same kinds.
  void check_fit(const Member& lead, StepContext& context) const;
  // Throws if a merge has taken some tensors of one of its layers, and had no place for another.
  void check_layers_are_whole(const std::unordered_set<const Tensor*>& used,
                              const Member& lead) const;

  const ModelReference& reference;
  const Checkpoint model;
  const Architecture architecture;

 private:
  // The same for the names that transformers loads as one.
  std::string usual_name(std::string_view name) const;
  std::string_view own_name(std::string_view name) const;

  Ties ties_;
  // Both are filled when they are first needed.
  mutable std::map<std::string, std::string_view> by_usual_name_;
  mutable std::map<std::string, uint64_t, std::less<>> layer_counts_;
};

// Whether checkpoints of one model differ in having it: a buffer that loaders work out for
// themselves, or an MTP head, which finetunes lose.
bool may_be_missing(const Architecture& architecture, std::string_view name);

}  // namespace graftfs
