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

// Writes two models and a `recipe.json` of random steps into the folder, and returns its view.
Model write_random_recipe(Random& random, const Path& folder);

}  // namespace graftfs::eager
