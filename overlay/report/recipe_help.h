#pragma once

// What `steps` and `schema` show, made from the keys that recipes and steps declare.

#include "overlay/report/terminal.h"
#include "overlay/steps/step.h"

namespace graftfs {

std::string steps_help(const Terminal& terminal);
std::string step_help(const Step& step, const Terminal& terminal);

// Returns a JSON Schema in draft 7, since editors support that best.
Json recipe_schema();

}  // namespace graftfs
