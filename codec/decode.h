#pragma once

#include "base/bytes.h"
#include "codec/dtype.h"

namespace graftfs {

// How the codes of a quantized weight are read. Codes are one bit stream, lowest bits first.
enum class CodeKind : uint8_t {
  E4M3,       // code * scale
  E2M1,       // code * scale
  Offset,     // (code - 2^(bits-1) - offset) * scale, as compressed-tensors packs integers
  Signed,     // (code - offset) * scale, 8 bits in two's complement
  MlxAffine,  // R(R(code * scale) + offset)
  Over127,    // code * scale / 127, 8 bits in two's complement, as bitsandbytes rounds it
  Table       // table[code] * scale, 4 bits with the high nibble first
};

// What is done to every scale, in F32, before it multiplies a code.
enum class GlobalScale : uint8_t { None, Divides, Multiplies };

struct Encoding {
  CodeKind kind;
  unsigned bits;
  // Consecutive elements of a row that share a scale. A row's last group may be short.
  uint64_t group_size;
  Dtype scale_dtype;  // F32, BF16, F16, F8_E4M3 or F8_E8M0.
  // R: the format rounds each value to this dtype, before it is converted to the one asked for.
  Dtype rounding;
  GlobalScale global = GlobalScale::None;
};

struct DecodeRun {
  uint64_t columns;  // Elements in a row. The codes of each row start at a byte.
  ConstBytes codes;  // Whole rows.
  // One scale for each group of each row, or of a single row that serves all the rows given.
  ConstBytes scales;
  ConstBytes offsets;  // Laid out and typed like the scales. Empty where the format has none.
  float global_scale = 1;
  std::span<const float> table = {};        // Sixteen values of at most 1 in size.
  std::span<const uint32_t> group_of = {};  // Each column's group, unless the groups are in order.
};

// Writes BF16, F16 or F32. Returns false if a value is NaN or infinite, or overflows.
[[nodiscard]] bool decode(const Encoding& encoding, const DecodeRun& run, Dtype dtype, Bytes out);

enum class Towards : uint8_t { Rows, Awq };

// AWQ packs eight rows' codes into a word. In `in`, each eight runs of `run_words` words hold the
// columns 8j to 8j + 7 of such words at place j. In `out` they are the eight rows, as streams of
// 4-bit codes. Towards::Awq is the inverse.
void transpose_nibbles(ConstBytes in, uint64_t run_words, Towards towards, Bytes out);

// The row, of eight, that each nibble of such a word belongs to.
inline constexpr std::array<unsigned, 8> kAwqRowOfNibble{0, 2, 4, 6, 1, 3, 5, 7};

}  // namespace graftfs
