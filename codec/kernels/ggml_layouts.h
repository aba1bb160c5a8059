#pragma once

// Reads a tile of any of ggml's block types into one form, in which a value is
// scale * level - minimum.

#include "codec/ggml.h"

namespace graftfs {

struct UnpackedBlocks {
  static constexpr size_t kValues = 4096, kGroup = 16;

  struct Factors {
    float scale, minimum;
  };

  alignas(64) uint8_t codes[kValues];
  Factors groups[kValues / kGroup];
  // A level is the code's entry here, or else the signed byte code - zero.
  const CodeLevels* levels;
  uint8_t zero;
};

// The blocks must fit the tile, and have finite scales.
void unpack_blocks(Dtype dtype, ConstBytes blocks, UnpackedBlocks& out);

// Half the value of an NVFP4 scale, to go with kFp4Levels. Like ggml, this reads 0x7F as zero.
float halved_nvfp4_scale(uint8_t code);
// The same for MXFP4.
float halved_mxfp4_scale(uint8_t code);

}  // namespace graftfs
