#pragma once

// The tensors that `tie_word_embeddings` makes one, of which a checkpoint may store only some.

#include <string>
#include <vector>

#include "overlay/model/layout/model_layout.h"

namespace graftfs {

class Ties {
 public:
  using Group = std::vector<std::string>;

  // `head` shows that the model has one, and is its name unless the table knows better.
  Ties(const Tensors& tensors, const ModelLayout& layout, std::string_view head = {});

  // By the config's flag, or else by the family's default.
  bool are_on() const { return on_; }
  // Whether the config has the flag at all.
  bool are_declared() const { return declared_; }

  // In the checkpoint's own naming, whether the ties are on or not. Each has a stored member.
  const std::vector<Group>& groups() const { return groups_; }
  // Null if the name is in no group.
  const Group* group_of(std::string_view name) const;
  // The members that loaders make from another.
  std::vector<std::string> unstored(const Tensors& tensors) const;

 private:
  std::vector<Group> groups_;
  bool on_ = false, declared_ = false;
};

// Gives every member a tensor of its own, and says so in the config.
void untie(Checkpoint& model, const Ties& ties, const ModelLayout& layout,
           Diagnostics& diagnostics);

// True if the flag must stay on, since it does more than tie the head.
bool keeps_tie_flag(const ModelLayout& layout);

}  // namespace graftfs
