#pragma once

// Moves the codes of quantized weights between bit streams and ggml's blocks. No value changes.

#include <optional>

#include "codec/decode.h"

namespace graftfs {

// Returns how a block type reads as a stream of codes with scales, if it does.
std::optional<Encoding> stream_encoding(Dtype block_type);

// Takes blocks apart, in that encoding. `biases` is used only by MlxAffine. Returns false if a
// scale or bias is NaN or infinite.
[[nodiscard]] bool split_blocks(Dtype block_type, ConstBytes blocks, Bytes codes, Bytes scales,
                                Bytes biases);

// The inverse, for a type whose blocks hold their scales as they are, which K-quants do not.
void join_blocks(Dtype block_type, ConstBytes codes, ConstBytes scales, ConstBytes biases,
                 Bytes blocks);

// Writes each code with `new_bits` bits, after adding to it modulo 256. The codes are as many equal
// runs as there are addends. If there are several, each run is a multiple of 16 codes.
void shift_codes(ConstBytes codes, unsigned bits, std::span<const uint8_t> addends,
                 unsigned new_bits, Bytes out);

}  // namespace graftfs
