#pragma once

#include "overlay/container/container.h"

namespace graftfs {

// The preload library does not map runs shorter than this.
inline constexpr uint64_t kLeastSharedBytes = 128 * kKiB;

struct GgufOrder {
  std::vector<SharedTensor> tensors;
  // Where the data should start, modulo a page. Null if nothing could be shared.
  std::optional<uint64_t> start;
};

void sort_for_gguf(std::vector<SharedTensor>& tensors);

// GGUF allows any order but no gaps. Finds an order in which large copies keep their page offsets.
GgufOrder order_for_sharing(std::vector<SharedTensor> tensors, uint64_t alignment);

}  // namespace graftfs
