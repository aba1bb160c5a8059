#pragma once

#include <string>
#include <vector>

#include "overlay/model/layout/model_layout.h"

namespace graftfs {

// Whether it is an embedding or a head with as many rows as the config's `vocab_size`.
bool spans_vocabulary(const Architecture& architecture, const Tensors::value_type& entry);

// Returns a warning for each special token that then lies outside.
std::vector<std::string> set_vocabulary_size(Checkpoint& model, uint64_t size);

}  // namespace graftfs
