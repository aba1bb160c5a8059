#pragma once

#include "overlay/tensor/tensor.h"

namespace graftfs {

struct GgufOrder {
  std::vector<SharedTensor> tensors;
  // Where the data should start, modulo a page. Null if nothing could be shared.
  std::optional<uint64_t> start;
};

// GGUF allows any order but no gaps. Finds an order in which large copies keep their page offsets.
GgufOrder order_for_sharing(std::vector<SharedTensor> tensors, uint64_t alignment);

}  // namespace graftfs
