#pragma once

// The number formats, defined by arithmetic so that they share no trick with the kernels.

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <vector>

#include "base/bytes.h"
#include "codec/dtype.h"

namespace graftfs::numbers {

using Blob = std::vector<std::byte>;
using Values = std::vector<float>;

inline constexpr std::array kPlainFloats{Dtype::BF16, Dtype::F16, Dtype::F32};
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

struct Format {
  int exponent_bits;
  int mantissa_bits;
  int bias;
  double largest;
};

inline constexpr Format kE4m3{4, 3, 7, 448};
inline constexpr Format kE2m1{2, 1, 1, 6};

inline Format format_of(Dtype dtype) {
  if (dtype == Dtype::BF16) return {8, 7, 127, 0x1.FEp127};
  if (dtype == Dtype::F16) return {5, 10, 15, 65504};
  return {8, 23, 127, std::numeric_limits<float>::max()};
}

// Knows no special codes: those of infinity and NaN come out above `largest`.
inline double value_of(const Format& format, uint64_t code) {
  const uint64_t one = uint64_t{1} << format.mantissa_bits;
  const auto exponent = static_cast<int>(code / one % (1U << format.exponent_bits));
  const double size = std::ldexp(code % one + (exponent > 0 ? one : 0),
                                 std::max(exponent, 1) - format.bias - format.mantissa_bits);
  return code >> (format.exponent_bits + format.mantissa_bits) != 0 ? -size : size;
}

// The nearest code, ties to even. Saturates.
inline uint64_t code_of(const Format& format, double value) {
  const double size = std::min(std::abs(value), format.largest);
  const int exponent = std::max(std::ilogb(size), 1 - format.bias);
  const double steps = std::rint(std::ldexp(size, format.mantissa_bits - exponent));
  const uint64_t sign = std::signbit(value) ? 1U << format.exponent_bits : 0;
  return ((sign + (exponent + format.bias - 1)) << format.mantissa_bits) +
         static_cast<uint64_t>(steps);
}

// Overflows to infinity.
inline float rounded(Dtype dtype, float value) {
  if (!std::isfinite(value)) return value;
  const Format format = format_of(dtype);
  const double half_step = std::ldexp(1.0, format.bias - format.mantissa_bits - 1);
  if (std::abs(value) >= format.largest + half_step) return std::copysign(kInfinity, value);
  return static_cast<float>(value_of(format, code_of(format, value)));
}

// One stream, lowest bits first.
inline Blob packed(const std::vector<uint64_t>& codes, unsigned bits) {
  Blob out(ceil_div(codes.size() * bits, 8));
  for (size_t bit = 0; bit < codes.size() * bits; ++bit)
    out[bit / 8] |= std::byte((codes[bit / bits] >> bit % bits & 1) << bit % 8);
  return out;
}

inline Blob stored(Dtype dtype, const Values& values) {
  const Format format = format_of(dtype);
  Blob out;
  for (const float value : values) {
    const uint64_t beyond_largest = std::isnan(value) ? 2 : std::isinf(value) ? 1 : 0;
    const uint64_t code = code_of(format, std::isnan(value) ? kInfinity : value) + beyond_largest;
    for (unsigned shift = 0; shift < dtype_bits(dtype); shift += 8)
      out.push_back(std::byte(code >> shift));
  }
  return out;
}

// Every finite value of BF16 or F16.
inline Values every_value(Dtype dtype) {
  const Format format = format_of(dtype);
  Values values;
  for (uint64_t code = 0; code < 0x10000; ++code) {
    const double value = value_of(format, code);
    if (std::abs(value) <= format.largest) values.push_back(static_cast<float>(value));
  }
  return values;
}

// Bytes at an odd address, between guards that must stay as they are.
class OddBuffer {
 public:
  explicit OddBuffer(size_t size) : storage_(size + 2 * kGuard, kFill) {}
  explicit OddBuffer(const Blob& content) : OddBuffer(content.size()) {
    std::ranges::copy(content, bytes().begin());
  }

  Bytes bytes() { return Bytes(storage_).subspan(kGuard, storage_.size() - 2 * kGuard); }

  testing::AssertionResult holds(const Blob& content) const {
    const OddBuffer expected(content);
    if (storage_ == expected.storage_) return testing::AssertionSuccess();
    const auto at = std::ranges::mismatch(storage_, expected.storage_).in1 - storage_.begin();
    return testing::AssertionFailure() << "differs at byte " << at - ptrdiff_t{kGuard} << " of "
                                       << content.size() << " expected";
  }

 private:
  static constexpr size_t kGuard = 65;
  // A NaN in every float dtype, so that reading a guard shows too.
  static constexpr std::byte kFill{0xFF};

  Blob storage_;
};

}  // namespace graftfs::numbers
