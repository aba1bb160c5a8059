#pragma once

// The entries of the architecture table, which is embedded from overlay/model/architectures/.

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "base/json.h"
#include "overlay/model/layout/marks.h"
#include "overlay/model/pattern.h"

namespace graftfs {

// The first rule that matches gives a tensor's new name, or one for each of its parts.
struct NameRule {
  Pattern from;
  std::vector<Template> to;
};

// Facts in the table's form, compiled.
struct Family {
  explicit Family(Json given);

  Json facts;
  std::array<std::vector<Pattern>, kMarkKeys.size()> marks;
  std::vector<NameRule> renames, mlx_renames;
  std::map<std::string, std::string, std::less<>> fused_into;  // By the leaf of a module.
};

bool is_known_family(std::string_view model_type);
// The common decoder, with what the table adds for the model_type and then for the class.
std::shared_ptr<const Family> find_family(std::string_view model_type,
                                          std::string_view model_class);

}  // namespace graftfs
