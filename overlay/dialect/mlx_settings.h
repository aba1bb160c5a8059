#pragma once

#include "overlay/model/checkpoint.h"

namespace graftfs {

// transformers 5 saves some settings only under new keys. mlx-lm reads the old ones in most
// families, and silently takes its defaults without them. This writes both.
void spell_settings_for_mlx(Checkpoint& model);

}  // namespace graftfs
