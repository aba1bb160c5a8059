#pragma once

// What `blend` and mergekit configs share: matching the tensors of several models, comparing their
// configs, and settling the ties of the result.

#include <functional>

#include "overlay/model/layout/ties.h"

namespace graftfs {

// A model whose tensors are matched with another's.
class Partner {
 public:
  Partner(std::string name, Checkpoint loaded);

  // Finds a tensor by its name, by another name that the family has for it, or through a tie.
  const Tensor* find(std::string_view name) const;

  // Whether `name` is one of several that this model's config makes one tensor.
  bool ties(std::string_view name) const;

  // Whether `name` is tied and has no stored tensor of its own.
  bool borrows(std::string_view name) const {
    return ties(name) && !model.tensors.contains(own_name(name));
  }

  // Whether the two configs state different model types.
  bool has_other_type(const ModelLayout& lead) const;

  // Reports each setting that changes the answers and that differs in `lead`, whose config
  // the result takes.
  void compare_config(const ModelLayout& lead, std::string_view lead_label,
                      const std::string& place, Diagnostics& diagnostics) const;

  // Reports weights that both models have in subfolders, since the result keeps only `lead`'s.
  void report_other_weights(const Checkpoint& lead, const std::string& place,
                            Diagnostics& diagnostics) const;

  const std::string label;
  const Checkpoint model;
  const ModelLayout layout;

 private:
  std::string_view own_name(std::string_view name) const;

  Ties ties_;
  // Filled on first use.
  mutable std::map<std::string, std::string_view> by_canonical_name_;
};

// The ties of a model that is about to be merged with others.
class MergedTies {
 public:
  // Gives the model a tensor for each tied name that it does not store and that `needs_own`.
  MergedTies(Checkpoint& model, const ModelLayout& layout,
             const std::function<bool(const std::string&)>& needs_own);

  bool was_added(const std::string& name) const { return std::ranges::count(added_, name) > 0; }

  // After the merge, unties the model unless every group `stays_tied`. If all do, removes the added
  // tensors that turned out to be copies.
  void settle(Checkpoint& model, const std::function<bool(const Ties::Group&)>& stays_tied,
              Diagnostics& diagnostics) const;

  const Ties ties;

 private:
  const ModelLayout& layout_;
  Names added_;
};

}  // namespace graftfs
