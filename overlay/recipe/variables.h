#pragma once

// The names that `each` and `--set` give, and their expansion in a recipe.

#include <map>
#include <set>

#include "overlay/recipe/node.h"

namespace graftfs {

using Variables = std::map<std::string, Node, std::less<>>;

// Throws unless `${NAME}` could stand for it.
const std::string& variable_name(const Node& name);
// Reads each NAME=VALUE of `--set`.
Variables parse_assignments(const std::vector<std::string>& assignments);

// Its limit on size holds for all that it expands.
class Expander {
 public:
  // Replaces each `${NAME}` of a variable in keys and scalars. One that stands alone becomes the
  // value itself, whatever its type. All other text stays.
  Node expand(const Node& node, const Variables& variables);
  // The variables that it has met.
  const std::set<std::string>& used() const { return used_; }

 private:
  Node expand_scalar(const Node& scalar, const Variables& variables);
  void count(const Node& node);

  std::set<std::string> used_;
  uint64_t bytes_ = 0;
};

// Expands `~` and `${VAR}` from the environment.
std::string expand_variables(const Node& where, std::string_view text);
// The same, but a URL is refused.
std::string local_path(const Node& where, std::string_view text);
// A URL may carry a password or a signature.
std::string without_secrets(std::string url);

}  // namespace graftfs
