#pragma once

// The keys of a GGUF model that count its blocks, or say something of each.

#include "overlay/dialect/gguf/gguf_model.h"

namespace graftfs {

// A period, in the architecture table, says which layers have full attention: the last of every so
// many. Newer builds of llama.cpp prefer a list that has a flag for each block, if there is one.
// Returns null if the architecture's layers are all of one kind, or are not known.
const Json* find_period(const GgufModel& gguf);
std::vector<bool> every_so_many(uint64_t period, uint64_t layers);

// Returns which layers have full attention, by the list if there is one.
std::vector<bool> full_layers(const GgufModel& gguf, const Json& period, uint64_t layers);

// Records which layers have full attention. Those that no period describes get a list, which is
// refused unless the model had one.
void set_full_layers(GgufModel& gguf, const Json& period, const std::vector<bool>& is_full,
                     Diagnostics& diagnostics);

// Reports a loader that would give the layers other kinds than the keys mean.
void check_full_layers(const GgufModel& gguf, Diagnostics& diagnostics);

// Takes a key that may have a value for each block. An absent count is 0.
uint64_t count_for_block(const GgufModel& gguf, uint64_t block, std::string_view key);

bool has_full_attention(const GgufModel& gguf, uint64_t block);

// The layers from this one on take their keys and values from earlier ones.
uint64_t first_sharing_block(const GgufModel& gguf);

// Returns the weights of attention that this block does not need, though its like have them.
std::vector<std::string_view> weights_done_without(const GgufModel& gguf, uint64_t block);

// Says why llama.cpp cannot run a model of this depth, if it cannot.
std::optional<std::string> depth_fault(const GgufModel& gguf);

// llama.cpp divides Gemma 3's attention scores by the root of this, whatever the config said.
double assumed_query_scalar(const GgufModel& gguf);

// Brings the keys in line with layers that have just been put in a new order.
void reorder_block_keys(Checkpoint& model, const LayerOrder& order, Diagnostics& diagnostics);

// Gives each block that is new, or is replaced whole, the values that it has in `source`.
void carry_block_keys(Checkpoint& model, const Checkpoint& source,
                      const std::vector<Renaming>& moves, Diagnostics& diagnostics);

// Updates the block count if a step added or removed blocks at the end.
void update_block_count(const TensorSnapshot& before, Checkpoint& model);

}  // namespace graftfs
