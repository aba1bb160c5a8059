#pragma once

// An adapter may turn a language model into a classifier, which is another class in transformers.

#include "overlay/model/lora/adapter.h"

namespace graftfs {

// Whether a tensor or module has a name that transformers gives to the heads of tasks.
bool is_of_any_task_head(std::string_view name);

// Whether the adapter's saved module belongs to the head of its task.
bool is_in_task_head(const LoraAdapter& adapter, const AdaptedModule& module);

// Returns the rows of the head's last matrix, if the adapter has it.
std::optional<uint64_t> count_task_labels(const LoraAdapter& adapter);

// Gives the adapter's modules the names that they have in a language model.
void unwrap_task_modules(LoraAdapter& adapter, const ModelLayout& layout);

// Once the head is in the model, gives the config its class, labels and pad token, and drops the
// head that the model had. `source` has the adapter's files.
void follow_task_head(Checkpoint& model, const LoraAdapter& adapter, const Checkpoint& source,
                      Diagnostics& diagnostics);

}  // namespace graftfs
