#pragma once

// The block types of ggml, which GGUF files hold.

#include <array>
#include <optional>

#include "base/bytes.h"
#include "codec/dtype.h"

namespace graftfs {

// What the sixteen codes of IQ4_NL and IQ4_XS stand for, and twice what those of FP4 do.
using CodeLevels = std::array<int8_t, 16>;
alignas(16) inline constexpr CodeLevels kIq4Levels{-127, -104, -83, -65, -49, -35, -22, -10,
                                                   1,    13,   25,  38,  53,  69,  89,  113};
alignas(16) inline constexpr CodeLevels kFp4Levels{0, 1,  2,  3,  4,  6,  8,  12,
                                                   0, -1, -2, -3, -4, -6, -8, -12};

// The plain types, the K-quants, IQ4_NL, IQ4_XS, MXFP4, NVFP4 and F8_E4M3.
bool can_encode_blocks(Dtype dtype);

// All of those but Q8_0, FP4 and FP8, which ignore them.
bool blocks_use_importances(Dtype dtype);

// Encodes whole blocks of BF16, F16 or F32, with the bytes that ggml gives. With `importances`,
// one for each column, the blocks are whole rows. Returns false if a value is NaN or infinite, or
// too large for the type, or if an importance is negative or not finite.
//
// The bytes differ only where ggml's go wrong: for FP4 scales at the ends of their range, and for
// importances that are all zero, or whose largest is not within 2^-64 to 2^64.
[[nodiscard]] bool encode_blocks(Dtype from, ConstBytes in, Dtype to, Bytes out,
                                 std::span<const float> importances = {});

// Every type that a weight may have but those with grids. F8_E4M3 and the plain floats count as
// blocks of one value.
bool can_decode_blocks(Dtype dtype);

// Writes ggml's values of whole blocks, times `factor`, as BF16, F16 or F32. Returns false if a
// scale or a value is NaN or infinite, or overflows.
[[nodiscard]] bool decode_blocks(Dtype from, ConstBytes in, Dtype to, Bytes out, float factor = 1);

// The first block with a scale that is NaN or infinite. `bytes` start at any `offset` of a tensor,
// from which the result counts.
std::optional<uint64_t> find_bad_scale(Dtype dtype, uint64_t offset, ConstBytes bytes);

}  // namespace graftfs
