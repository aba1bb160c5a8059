#pragma once

// What `help` says of steps, topics and diagnostic codes. Its lists come from the registries, and
// scripts/write-reference copies them into the manual.

#include "overlay/report/terminal.h"
#include "overlay/suggestion.h"

namespace graftfs {

std::string steps_help(const Terminal& terminal);

Candidates help_topics();
// Lists all that help_on() knows: those topics, the steps and the codes.
Candidates help_names();
// Throws for another name, as for an unknown step.
std::string help_on(const std::string& name, const Terminal& terminal);

// If a flag has the name of a step or of a recipe's key, says how to write that, after "; ".
std::string advice_on_recipe_word(std::string_view flag);

}  // namespace graftfs
