#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/bytes.h"

namespace graftfs {

// Every dtype of safetensors, in the format's own ascending order, and then the block types of
// GGUF.
enum class Dtype : uint8_t {
  BOOL,
  F4,
  F6_E2M3,
  F6_E3M2,
  U8,
  I8,
  F8_E5M2,
  F8_E4M3,
  F8_E8M0,
  F8_E4M3FNUZ,
  F8_E5M2FNUZ,
  I16,
  U16,
  F16,
  BF16,
  I32,
  U32,
  F32,
  C64,
  F64,
  I64,
  U64,
  Q4_0,
  Q4_1,
  Q5_0,
  Q5_1,
  Q8_0,
  Q8_1,
  Q2_K,
  Q3_K,
  Q4_K,
  Q5_K,
  Q6_K,
  Q8_K,
  IQ2_XXS,
  IQ2_XS,
  IQ3_XXS,
  IQ1_S,
  IQ4_NL,
  IQ3_S,
  IQ2_S,
  IQ4_XS,
  IQ1_M,
  TQ1_0,
  TQ2_0,
  MXFP4,
  NVFP4,
  Q1_0,
  Q2_0,
};

using Shape = std::vector<uint64_t>;

inline constexpr size_t kMaxRank = 32;

// Such as "BF16", as in a safetensors header, or "Q4_K".
std::string_view dtype_name(Dtype dtype);
std::optional<Dtype> parse_dtype(std::string_view name);
// The elements of a row that are stored as one, which is 1 unless it is a block type.
unsigned dtype_block(Dtype dtype);
// The bits of one element, or of one block of a block type.
unsigned dtype_bits(Dtype dtype);
// That size in bytes, rounded up. In safetensors it is also the alignment.
unsigned dtype_width(Dtype dtype);

constexpr bool is_block_type(Dtype dtype) { return dtype > Dtype::U64; }

// The dtypes that arithmetic reads and writes.
constexpr bool is_plain_float(Dtype dtype) {
  return dtype == Dtype::BF16 || dtype == Dtype::F16 || dtype == Dtype::F32;
}

// Both throw past kMaxBytes; byte_size also unless there are whole bytes and whole blocks.
uint64_t element_count(const Shape& shape);
uint64_t byte_size(Dtype dtype, const Shape& shape);

// As "[4096, 128]".
std::string shape_text(const Shape& shape);

using Float8Values = std::array<float, 256>;

// The value of each code of an F8 dtype. Null for any other dtype.
const Float8Values* float8_values(Dtype dtype);

}  // namespace graftfs
