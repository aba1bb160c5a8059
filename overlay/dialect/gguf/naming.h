#pragma once

#include "overlay/dialect/gguf/transforms.h"
#include "overlay/model/layout/model_layout.h"

namespace graftfs {

struct GgufTensors {
  Tensors tensors;
  uint64_t mtp_blocks = 0;
  uint64_t of_towers = 0, of_mtp = 0;  // Left out.
};

// A model's tensors under llama.cpp's names and in its layout, with quantized weights decoded.
// `family` is an entry of gguf_family. Throws for a tensor that has no place there.
GgufTensors rename_for_gguf(const Tensors& tensors, const Architecture& architecture,
                            const Json& family, const TransformContext& context);

}  // namespace graftfs
