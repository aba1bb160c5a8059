#pragma once

// Numbers in the arguments of steps.

#include <cstdint>
#include <optional>
#include <string_view>

#include "overlay/recipe/node.h"

namespace graftfs {

inline constexpr uint64_t kMaxListedNumbers = 100'000;

// A length along an axis, from 0 to kMaxBytes.
uint64_t side_of(const Node& number);
// Reads "0-15,8-31", or a list of such texts, as the numbers of layers or experts. A range may run
// backwards, and an open one, as "4-", runs to the last of `count`.
std::vector<uint64_t> numbers_of(const Node& ranges, uint64_t count, std::string_view noun);
// Rounds to F32, and refuses at `where` a value that does not fit.
float to_f32(double value, const Node& where);

}  // namespace graftfs
