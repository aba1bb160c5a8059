#pragma once

#include "overlay/mergekit/places.h"

namespace graftfs {

// Follows a config's `chat_template`: a template, the name of one, or `auto` for the one that most
// of the models have.
void choose_chat_template(const Node& choice, const Members& members, Checkpoint& model,
                          StepContext& context);

}  // namespace graftfs
