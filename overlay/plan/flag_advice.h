#pragma once

// Messages give advice in the words of a recipe. These add how to follow it with flags.

#include "overlay/plan/recipe.h"

namespace graftfs {

// If the step came from a flag that cannot express the advised key, the advice becomes the whole
// step with that key.
void suit_to_flag(WayOut& way_out, const StepCall& call);

// Returns the text to append to a message when the target has no recipe.
std::string advice_for_flags(const WayOut& way_out);

}  // namespace graftfs
