#pragma once

#include "overlay/model/checkpoint.h"

namespace graftfs {

// Tells the config, and any that comes later, if all weights now have this dtype.
void declare_if_whole(Checkpoint& model, Dtype dtype, bool even_if_absent);

}  // namespace graftfs
