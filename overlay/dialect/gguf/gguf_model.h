#pragma once

#include <sys/types.h>
#include "codec/gguf.h"
#include "overlay/model/names.h"
#include "overlay/tensor/tensor.h"

namespace graftfs {

struct Checkpoint;
struct LayerOrder;

// What a GGUF model has in place of a config and a tokenizer's files.
struct GgufModel {
  GgufKeys keys;
  mode_t mode = 0444;  // No wider than that of the files which the keys came from.
  // If set, the view is refused unless the recipe has named its pre-tokenizer.
  bool unknown_pre = false;

  std::string architecture() const;
  // With the architecture in front, as "llama.block_count".
  std::string own_key(std::string_view key) const;
  // These take such a key without the architecture. A count that is absent is 0.
  uint64_t count(std::string_view key) const;
  void set_count(std::string_view key, uint64_t count);

  // For reports. A long array is given by its length and hash.
  Json summary() const;
};

inline constexpr std::string_view kBlockPrefix = "blk";
// How many of the last blocks are MTP heads.
inline constexpr std::string_view kMtpBlocksKey = "nextn_predict_layers";

// Cuts a name such as "blk.3.attn_q.weight".
std::optional<NumberedName> block_of(std::string_view name);
bool is_mtp_block(const Tensors& tensors, uint64_t number);

// Says which layers have full attention, in the key that the family's `period` names. Throws unless
// they are every so many, since llama.cpp knows no other order.
void set_period(GgufModel& gguf, const Json& period, const std::vector<bool>& is_full);
uint64_t period_of(const GgufModel& gguf, const Json& period);
std::vector<bool> every_so_many(uint64_t period, uint64_t layers);

// llama.cpp divides Gemma 3's attention scores by the root of this, whatever the config said.
double assumed_query_scalar(const GgufModel& gguf);

// Brings the keys in line with layers that have just been put in a new order. Returns false if the
// table lacks the architecture, so that only the usual keys could follow.
bool reorder_block_keys(Checkpoint& model, const LayerOrder& order);

// Counts the blocks anew if a step added some at the end, or took some from it.
void update_block_count(const TensorSnapshot& before, Checkpoint& model);

}  // namespace graftfs
