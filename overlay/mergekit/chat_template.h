#pragma once

#include "overlay/mergekit/places.h"

namespace graftfs {

// Applies a config's `chat_template`: a template, the name of one, or `auto` for the most common
// one among the models.
void choose_chat_template(const Node& choice, const Members& members, Checkpoint& model,
                          StepContext& context);

}  // namespace graftfs
