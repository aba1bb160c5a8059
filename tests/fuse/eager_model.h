#pragma once

// A model held whole in memory, and steps that work on it in the plainest way.

#include <map>
#include <random>

#include "base/file.h"
#include "base/json.h"
#include "tests/codec/numbers.h"

namespace graftfs::eager {

struct Array {
  Dtype dtype;
  Shape shape;
  numbers::Blob bytes;
};

using Model = std::map<std::string, Array>;
using Random = std::mt19937_64;

// From 0 to `bound` - 1.
inline uint64_t below(Random& random, uint64_t bound) { return random() % bound; }

Model random_model(Random& random, const std::string& prefix);
// In one to three shards, with tensors in any order and headers of any length.
void write_model(Random& random, const Model& model, const Path& folder);

// Changes `model` and returns the step that does the same, or null if the step that it drew does
// not apply. The donor is in the folder "donor".
Json apply_random_step(Random& random, Model& model, const Model& donor);
// The same for `quantize`, which must come last.
Json apply_quantize(Random& random, Model& model);

}  // namespace graftfs::eager
