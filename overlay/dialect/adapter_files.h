#pragma once

#include "overlay/model/checkpoint.h"

namespace graftfs {

// Gives the model those files of a merged adapter that change its answers.
void take_adapter_files(Checkpoint& model, const Checkpoint& adapter, bool trained_tokens,
                        bool has_task_head, Diagnostics& diagnostics);

}  // namespace graftfs
