#pragma once

#include "overlay/plan/plan.h"

namespace graftfs {

// Gives a README.md and the sources' licence files to each folder that a view wants a card for.
// The plan's sources must still be open.
void add_cards(Plan& plan, bool strict);

}  // namespace graftfs
