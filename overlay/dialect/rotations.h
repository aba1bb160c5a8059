#pragma once

// A checkpoint may store weights with a Hadamard rotation folded in, and list them in a manifest. A
// loader must then rotate the input of just those weights.

#include <set>

#include "overlay/model/checkpoint.h"

namespace graftfs {

inline constexpr std::string_view kRotationsFile = "hadamard_packing.json";

struct Rotations {
  uint64_t block_size = 1;
  std::map<uint64_t, Json> signs;  // By the width of a row. Empty if no sign is flipped.
  std::set<std::string, std::less<>> tensors;  // By their present names, wherever steps moved them.
};

// Reports a manifest of an unknown kind, and weights of which it can no longer tell.
Rotations find_rotations(const Checkpoint& model, Diagnostics& diagnostics);

// Reports a manifest that a view would show, though steps have moved the weights that it lists.
void check_rotations(const Checkpoint& model, Diagnostics& diagnostics);

}  // namespace graftfs
