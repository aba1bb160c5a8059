#pragma once

// Turns the flags of a target into what a recipe would say.

#include "overlay/plan/recipe.h"

namespace graftfs {

// Returns the recipe that a model and its flags stand for. `merge` is a piped mergekit config.
Node document_of_flags(const Target& target, const std::optional<Node>& merge, Journal& journal);

// Returns the list of steps that the flags after a recipe add to each of its views.
Node steps_after_recipe(const Target& target, Journal& journal);

}  // namespace graftfs
