#include "codec/float8.h"

#include <cmath>
#include <initializer_list>
#include <limits>

namespace graftfs {
namespace {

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
