#pragma once

// The text of a recipe's paths and URLs. Nothing here looks at a file.

#include "overlay/recipe/node.h"

namespace graftfs {

// Expands `~` and `${VAR}` from the environment.
std::string expand_variables(const Node& where, std::string_view text);
// The same, but a URL is refused.
std::string local_path(const Node& where, std::string_view text);
// A URL may carry a password or a signature.
std::string without_secrets(std::string url);

}  // namespace graftfs
