#include "codec/dtype.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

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
    block_type("NVFP4", 64, 36),    block_type("Q1_0", 128, 18),
});

const DtypeFacts& facts_of(Dtype dtype) {
  const auto place = static_cast<size_t>(dtype);
  return is_block_type(dtype) ? kBlockTypeFacts[place - kDtypeFacts.size()] : kDtypeFacts[place];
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

}  // namespace graftfs
