#pragma once

#include "overlay/dialect/dialect.h"

namespace graftfs {

// Reports it if `repack` would keep values of the model that this scheme would round again.
void point_to_repack(const Checkpoint& model, const SchemeEntry& scheme, Diagnostics& diagnostics);

}  // namespace graftfs
