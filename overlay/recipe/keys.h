#pragma once

// The keys of a recipe as data. Parsing, suggestions, help and the JSON Schema all read them.

#include "overlay/recipe/node.h"

namespace graftfs {

enum class Takes : uint8_t {
  Text,
  Texts,  // One, or a list, as are Patterns and Integers.
  Patterns,
  Integer,
  Integers,
  Number,
  Boolean,
  Source,
  Renames,  // {PATTERN: TEMPLATE}
  Weights,  // {SOURCE: NUMBER}
  Map,
  Any,
  Steps,
  Output,
  Architecture
};

inline constexpr std::string_view kRequired = "required", kOptional;

struct RecipeKey {
  std::string_view name;
  Takes takes;
  std::string_view fallback;  // kRequired, kOptional or the default value.
  std::string_view help;
  std::vector<std::string_view> choices = {};  // If set, no other value is allowed.
  std::string_view noun = name;                // What a choice is called in an error.
  bool ignores_case = false;                   // The choices are in lower case then.
};

using RecipeKeys = std::vector<RecipeKey>;

// `map` with the defaults filled in. Throws for a key that is unknown or missing, and for a value
// that is not among its choices.
Node bind_keys(Node map, const RecipeKeys& keys);

}  // namespace graftfs
