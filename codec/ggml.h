#pragma once

// The block types of ggml, which GGUF files hold.

#include <optional>

#include "base/bytes.h"
#include "codec/dtype.h"

namespace graftfs {

// Encodes whole blocks of BF16, F16 or F32 as Q8_0, Q4_0, Q5_0, Q5_1, Q4_K, Q5_K or Q6_K, with the
// bytes that ggml gives without an importance matrix. Returns false if a value is NaN or infinite,
// or a scale overflows.
[[nodiscard]] bool encode_blocks(Dtype from, ConstBytes in, Dtype to, Bytes out);

// MXFP4 blocks from the codes and scales of a safetensors checkpoint, whose codes are in order.
void repack_mxfp4(ConstBytes codes, ConstBytes scales, Bytes out);

// The types above.
bool can_decode_blocks(Dtype dtype);
void decode_blocks(Dtype dtype, ConstBytes in, std::span<float> out);

// The first block with a scale that is NaN or infinite. `bytes` start at any `offset` of a tensor,
// from which the result counts.
std::optional<uint64_t> find_bad_scale(Dtype dtype, uint64_t offset, ConstBytes bytes);

}  // namespace graftfs
