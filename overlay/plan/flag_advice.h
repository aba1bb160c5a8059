#pragma once

// Messages give advice in the words of a recipe. These add how to follow it with flags.

#include "overlay/plan/recipe.h"

namespace graftfs {

// If a flag gave the step, and the way out is a key that the flag cannot say, this makes it the
// whole step with that key.
void suit_to_flag(WayOut& way_out, const StepCall& call);

// What to add to a message about a target without a recipe.
std::string advice_for_flags(const WayOut& way_out);

}  // namespace graftfs
