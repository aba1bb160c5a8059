#pragma once

// Expands the variables of `each` and `--set` in a recipe, and the environment's in a path.

#include <map>
#include <set>

#include "overlay/recipe/node.h"

namespace graftfs {

using Variables = std::map<std::string, Node, std::less<>>;

// Returns the name. Throws unless it is valid in `${NAME}`.
const std::string& variable_name(const Node& name);

// Reads each NAME=VALUE of `--set`.
Variables parse_assignments(const std::vector<std::string>& assignments);

// One size limit covers everything that an Expander expands.
class Expander {
 public:
  // Replaces each `${NAME}` of a variable in keys and scalars. One that stands alone becomes the
  // value itself, whatever its type. All other text stays.
  Node expand(const Node& node, const Variables& variables);

  // Returns the variables that it has expanded so far.
  const std::set<std::string>& used() const { return used_; }

 private:
  Node expand_scalar(const Node& scalar, const Variables& variables);
  void count(const Node& node);

  std::set<std::string> used_;
  uint64_t bytes_ = 0;
};

// Expands `~` and `${VAR}` from the environment.
std::string expand_variables(const Node& where, std::string_view text);

// Expands a path like expand_variables(), but refuses a URL.
std::string local_path(const Node& where, std::string_view text);

// Removes a URL's credentials and query, which may carry a password or a signature.
std::string without_secrets(std::string url);

}  // namespace graftfs
