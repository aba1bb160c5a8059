#pragma once

// A card is published, so what goes into it must be inert and must tell nothing of this computer.

#include "overlay/plan/plan.h"

namespace graftfs {

// Removes tokens, URLs' credentials and queries, and all but the last part of each absolute path.
std::string publishable(std::string text);

// Returns a path or URL of a recipe as a card may show it. `location` is what it stood for, or "".
std::string published_place(const std::string& word, const std::string& location);

// Returns Markdown that shows any text as one code span, in a table too.
std::string code_span(std::string_view text);
// Returns a YAML scalar on one line, which is a string in YAML 1.1 and 1.2.
std::string yaml_string(std::string_view text);
// Returns the lines of a key with one value or a list, or "" if it has none.
std::string yaml_key(std::string_view key, const std::vector<std::string>& values);

// Passes over an empty item too.
void add_once(std::vector<std::string>& list, const std::string& item);

// Returns the YAML of these views and of those that they are built on, with variables expanded.
std::string published_recipe(const PlanBasis& basis, const std::vector<View*>& views);

}  // namespace graftfs
