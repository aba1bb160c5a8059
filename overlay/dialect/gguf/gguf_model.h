#pragma once

#include <sys/types.h>

#include "codec/gguf.h"

namespace graftfs {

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

}  // namespace graftfs
