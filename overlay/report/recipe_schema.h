#pragma once

#include "base/json.h"
#include "overlay/recipe/keys.h"

namespace graftfs {

// Returns a JSON Schema (draft 7) with every step and key.
Json recipe_schema();

// Names a kind of value for the help, as in "a pattern or a list".
std::string_view kind_in_words(Takes takes);

// Every step takes it, beside its own keys.
RecipeKey optional_key();

}  // namespace graftfs
