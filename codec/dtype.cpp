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
};

// In the order of the enum.
constexpr std::array<DtypeFacts, 22> kDtypeFacts{{
    {"BOOL", 8},        {"F4", 4},      {"F6_E2M3", 6}, {"F6_E3M2", 6}, {"U8", 8},
    {"I8", 8},          {"F8_E5M2", 8}, {"F8_E4M3", 8}, {"F8_E8M0", 8}, {"F8_E4M3FNUZ", 8},
    {"F8_E5M2FNUZ", 8}, {"I16", 16},    {"U16", 16},    {"F16", 16},    {"BF16", 16},
    {"I32", 32},        {"U32", 32},    {"F32", 32},    {"C64", 64},    {"F64", 64},
    {"I64", 64},        {"U64", 64},
}};

}  // namespace

std::string_view dtype_name(Dtype dtype) { return kDtypeFacts[static_cast<size_t>(dtype)].name; }

std::optional<Dtype> parse_dtype(std::string_view name) {
  const auto* found = std::ranges::find(kDtypeFacts, name, &DtypeFacts::name);
  if (found == kDtypeFacts.end()) return std::nullopt;
  return static_cast<Dtype>(found - kDtypeFacts.begin());
}

unsigned dtype_bits(Dtype dtype) { return kDtypeFacts[static_cast<size_t>(dtype)].bits; }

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
  const uint64_t bits = element_count(shape) * dtype_bits(dtype);
  if (bits % 8 != 0)
    fail("{} {} is not a whole number of bytes", dtype_name(dtype), shape_text(shape));
  if (bits / 8 > kMaxBytes)
    fail("the size of shape {} overflows the limit of 1 PiB", shape_text(shape));
  return bits / 8;
}

std::string shape_text(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

}  // namespace graftfs
