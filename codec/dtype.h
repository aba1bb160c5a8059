#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/bytes.h"

namespace graftfs {

// Every dtype of safetensors, in the format's own ascending order.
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
};

using Shape = std::vector<uint64_t>;

inline constexpr size_t kMaxRank = 32;

// The name in a safetensors header, such as "BF16".
std::string_view dtype_name(Dtype dtype);
std::optional<Dtype> parse_dtype(std::string_view name);
unsigned dtype_bits(Dtype dtype);
// Bytes in one element, and 1 for the dtypes narrower than a byte. Also the alignment.
unsigned dtype_width(Dtype dtype);

// The dtypes that arithmetic reads and writes.
constexpr bool is_plain_float(Dtype dtype) {
  return dtype == Dtype::BF16 || dtype == Dtype::F16 || dtype == Dtype::F32;
}

// Both throw past kMaxBytes; byte_size also when the bits make no whole number of bytes.
uint64_t element_count(const Shape& shape);
uint64_t byte_size(Dtype dtype, const Shape& shape);

// As "[4096, 128]".
std::string shape_text(const Shape& shape);

}  // namespace graftfs
