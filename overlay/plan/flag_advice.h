#pragma once

// Messages give advice in the words of a recipe. These add how to follow it with flags.

#include "overlay/plan/recipe.h"

namespace graftfs {

// For a message about a step. If a flag gave the step and the message names a key that the flag
// cannot say, this adds the whole step as --step.
std::string with_step_as_flag(std::string_view message, const StepCall& call);

// For any message about a target without a recipe, which may name a further step or a view's key.
std::string with_advice_for_flags(std::string_view message);

}  // namespace graftfs
