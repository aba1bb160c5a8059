#pragma once

#include "overlay/model/lora/adapter.h"

namespace graftfs {

// If the adapter changes an embedding or an output head that the model ties together, gives the
// head a tensor of its own and says so in the config. A saved tensor that PEFT would load into
// their shared storage becomes the replacement of both. Returns whether it untied them.
bool untie_for_adapter(Checkpoint& model, LoraAdapter& adapter);

}  // namespace graftfs
