#pragma once

// What an adapter brings whole, for the `lora` step: tensors, rows of an embedding, a tokenizer.

#include "overlay/model/layout/name_map.h"
#include "overlay/model/lora/ties.h"
#include "overlay/steps/step.h"

namespace graftfs {

SavedTensors saved_tensors(const LoraAdapter& adapter, const SiteIndex& index);

// An embedding or a head may change its number of rows. Each returns whether it changed one.
bool replace_saved_tensors(Tensors& tensors, const Architecture& architecture,
                           const SavedTensors& saved, const LoraOptions& options,
                           StepContext& context);
bool replace_token_rows(Tensors& tensors, const LoraAdapter& adapter, const SiteIndex& index,
                        const Ties& ties);

// Sets `vocab_size` if the adapter changed it. Throws unless every embedding and head followed.
void follow_vocabulary(const Tensors& before, Checkpoint& model, const Architecture& architecture,
                       const Node& where, StepContext& context);

// Takes the adapter's tokenizer if it trained tokens, or else warns where its chat template
// differs.
void follow_tokenizer(Checkpoint& model, const Checkpoint& adapter, bool trained_tokens,
                      const Node& where, StepContext& context);

}  // namespace graftfs
