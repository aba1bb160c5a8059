#include "codec/dtype.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <limits>

#include "base/error.h"

namespace graftfs {
namespace {

struct DtypeFacts {
  std::string_view name;
  unsigned bits;
  unsigned block = 1;
};

constexpr DtypeFacts block_type(std::string_view name, unsigned elements, unsigned bytes) {
  return {name, 8 * bytes, elements};
}

// In the order of the enum.
constexpr std::array<DtypeFacts, 22> kDtypeFacts{{
    {"BOOL", 8},        {"F4", 4},      {"F6_E2M3", 6}, {"F6_E3M2", 6}, {"U8", 8},
    {"I8", 8},          {"F8_E5M2", 8}, {"F8_E4M3", 8}, {"F8_E8M0", 8}, {"F8_E4M3FNUZ", 8},
    {"F8_E5M2FNUZ", 8}, {"I16", 16},    {"U16", 16},    {"F16", 16},    {"BF16", 16},
    {"I32", 32},        {"U32", 32},    {"F32", 32},    {"C64", 64},    {"F64", 64},
    {"I64", 64},        {"U64", 64},
}};

constexpr auto kBlockTypeFacts = std::to_array({
    block_type("Q4_0", 32, 18),     block_type("Q4_1", 32, 20),     block_type("Q5_0", 32, 22),
    block_type("Q5_1", 32, 24),     block_type("Q8_0", 32, 34),     block_type("Q8_1", 32, 36),
    block_type("Q2_K", 256, 84),    block_type("Q3_K", 256, 110),   block_type("Q4_K", 256, 144),
    block_type("Q5_K", 256, 176),   block_type("Q6_K", 256, 210),   block_type("Q8_K", 256, 292),
    block_type("IQ2_XXS", 256, 66), block_type("IQ2_XS", 256, 74),  block_type("IQ3_XXS", 256, 98),
    block_type("IQ1_S", 256, 50),   block_type("IQ4_NL", 32, 18),   block_type("IQ3_S", 256, 110),
    block_type("IQ2_S", 256, 82),   block_type("IQ4_XS", 256, 136), block_type("IQ1_M", 256, 56),
    block_type("TQ1_0", 256, 54),   block_type("TQ2_0", 256, 66),   block_type("MXFP4", 32, 17),
    block_type("NVFP4", 64, 36),    block_type("Q1_0", 128, 18),    block_type("Q2_0", 64, 18),
});

const DtypeFacts& facts_of(Dtype dtype) {
  const auto place = static_cast<size_t>(dtype);
  return is_block_type(dtype) ? kBlockTypeFacts[place - kDtypeFacts.size()] : kDtypeFacts[place];
}

constexpr float kFloat8Nan = std::numeric_limits<float>::quiet_NaN();

Float8Values signed_float8(int mantissa_bits, int bias, std::initializer_list<int> nan_codes) {
  Float8Values values{};
  const int one = 1 << mantissa_bits;
  for (int code = 0; code < 128; ++code) {
    const int exponent = code / one;
    const auto fraction = static_cast<float>(code % one + (exponent > 0 ? one : 0));
    values[code] = std::ldexp(fraction, (exponent > 0 ? exponent : 1) - bias - mantissa_bits);
    values[code + 128] = -values[code];
  }
  for (const int code : nan_codes) values[code] = kFloat8Nan;
  return values;
}

Float8Values e5m2_table() {
  Float8Values values = signed_float8(2, 15, {0x7D, 0x7E, 0x7F, 0xFD, 0xFE, 0xFF});
  values[0x7C] = std::numeric_limits<float>::infinity();
  values[0xFC] = -values[0x7C];
  return values;
}

Float8Values e8m0_table() {
  Float8Values values{};
  for (int code = 0; code < 255; ++code) values[code] = std::ldexp(1.0F, code - 127);
  values[255] = kFloat8Nan;
  return values;
}

}  // namespace

std::string_view dtype_name(Dtype dtype) { return facts_of(dtype).name; }

std::optional<Dtype> parse_dtype(std::string_view name) {
  for (size_t place = 0; place < kDtypeFacts.size() + kBlockTypeFacts.size(); ++place)
    if (const auto dtype = static_cast<Dtype>(place); dtype_name(dtype) == name) return dtype;
  return std::nullopt;
}

unsigned dtype_block(Dtype dtype) { return facts_of(dtype).block; }

unsigned dtype_bits(Dtype dtype) { return facts_of(dtype).bits; }

unsigned dtype_width(Dtype dtype) { return (dtype_bits(dtype) + 7) / 8; }

uint64_t element_count(const Shape& shape) {
  // Sides of zero are left out of the product, so that no part of a shape can overflow either.
  uint64_t count = 1;
  bool empty = false;
  for (const uint64_t side : shape) {
    empty |= side == 0;
    if (__builtin_mul_overflow(count, std::max<uint64_t>(side, 1), &count) || count > kMaxBytes)
      fail("the size of shape {} overflows the limit of 1 PiB", shape_text(shape));
  }
  return empty ? 0 : count;
}

uint64_t byte_size(Dtype dtype, const Shape& shape) {
  const unsigned block = dtype_block(dtype);
  if (block > 1 && (shape.empty() || shape.back() % block != 0))
    fail("the rows of {} {} are not whole blocks of {}", dtype_name(dtype), shape_text(shape),
         block);
  const uint64_t bits = element_count(shape) / block * dtype_bits(dtype);
  if (bits % 8 != 0)
    fail("{} {} is not a whole number of bytes", dtype_name(dtype), shape_text(shape));
  if (bits / 8 > kMaxBytes)
    fail("the size of shape {} overflows the limit of 1 PiB", shape_text(shape));
  return bits / 8;
}

std::string shape_text(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

const Float8Values* float8_values(Dtype dtype) {
  static const Float8Values e4m3 = signed_float8(3, 7, {0x7F, 0xFF});
  static const Float8Values e4m3_fnuz = signed_float8(3, 8, {0x80});
  static const Float8Values e5m2 = e5m2_table();
  static const Float8Values e5m2_fnuz = signed_float8(2, 16, {0x80});
  static const Float8Values e8m0 = e8m0_table();
  switch (dtype) {
    case Dtype::F8_E4M3:
      return &e4m3;
    case Dtype::F8_E4M3FNUZ:
      return &e4m3_fnuz;
    case Dtype::F8_E5M2:
      return &e5m2;
    case Dtype::F8_E5M2FNUZ:
      return &e5m2_fnuz;
    case Dtype::F8_E8M0:
      return &e8m0;
    default:
      return nullptr;
  }
}

}  // namespace graftfs
