#pragma once

// The keys of a recipe as data. Parsing, suggestions, help and the JSON Schema all read them.

#include <cstdint>
#include <optional>
#include <string_view>

#include "codec/dtype.h"
#include "overlay/recipe/node.h"

namespace graftfs {

enum class Takes : uint8_t {
  Text,
  Texts,  // One value or a list, like Patterns and Integers.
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
  bool ignores_case = false;                   // If set, `choices` must be in lower case.
  std::string_view listed_by = {};  // The command that lists `choices`, if they are many.
};

using RecipeKeys = std::vector<RecipeKey>;

// Returns `map` with the defaults filled in. Throws for a key that is unknown or missing, and for a
// value that is not among its choices.
Node bind_keys(Node map, const RecipeKeys& keys);

inline constexpr uint64_t kMaxListedNumbers = 100'000;

// Reads the length of an axis, from 0 to kMaxBytes.
uint64_t side_of(const Node& number);

// Reads "0-15,8-31", or a list of such texts, as the numbers of layers or experts. A range may run
// backwards, and an open one, as "4-", runs to the last of `count`.
std::vector<uint64_t> numbers_of(const Node& ranges, uint64_t count, std::string_view noun);

// Rounds to F32, and refuses at `where` a value that does not fit.
float to_f32(double value, const Node& where);

// These declare the key `to`, and read its dtype from the bound arguments.
RecipeKey dtype_key(std::string_view fallback);
Dtype target_dtype(const Node& arguments);

// Returns the short names of the dtypes that `to` takes.
std::vector<std::string_view> float_dtype_names();

// Returns a dtype's name in a config, such as "bfloat16".
std::string_view config_dtype_name(Dtype dtype);

// Finds a float dtype by any of its names, such as "bf16" or "bfloat16".
std::optional<Dtype> float_dtype_named(std::string_view name);

}  // namespace graftfs
