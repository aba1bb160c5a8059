#pragma once

// An adapter names tensors as they lie in memory, where a loader has renamed, cut, joined and
// stacked the stored ones.

#include <map>
#include <string>
#include <vector>

#include "overlay/model/layout/model_layout.h"

namespace graftfs {

// Stored rows that a tensor in memory is made of.
struct Site {
  std::vector<std::string> tensors;  // One, or one for each expert.
  bool per_expert = false;
  // If loading cuts the tensor, the names of all its parts, and which of them this is.
  std::vector<std::string> parts = {};
  size_t part = 0;
};

// Several, if loading joins them along the rows.
using Sites = std::vector<Site>;

class SiteIndex {
 public:
  // `unstored` are the names of tied tensors that the model could be given.
  SiteIndex(const Tensors& tensors, std::vector<std::string> unstored,
            const Architecture& architecture);

  // Empty if the model has no such tensor, under any name that a loader gives it.
  Sites find(const std::string& name) const;
  // The stored name, if one tensor is all of it and no more. Else the name itself.
  std::string whole(const std::string& name) const;

 private:
  void add_expert(const std::string& name, const NumberedName& expert);
  void add_stack(const std::string& name);
  void add_renamed(const std::string& name);
  Sites find_exactly(const std::string& name) const;

  const Tensors& tensors_;
  std::vector<std::string> unstored_;
  const Architecture& architecture_;
  std::map<std::string, Sites> sites_;
};

}  // namespace graftfs
