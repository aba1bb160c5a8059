// How each symmetric format turns the largest magnitude of a group into a scale, and a value over
// that scale into a code. The references compute in the weight's dtype T, so each round_to<T> here
// stands for one of their operations.

#if defined(GRAFTFS_KERNELS_RULES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAFTFS_KERNELS_RULES_INL_H
#undef GRAFTFS_KERNELS_RULES_INL_H
#else
#define GRAFTFS_KERNELS_RULES_INL_H
#endif

#include <limits>

#include "codec/kernels/codes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graftfs::HWY_NAMESPACE {

// A group in each lane.
struct ByteScales {
  Floats divisor;
  Words stored;
};

// For the formats that store the divisor itself, as T.
struct FloatScales {
  Floats divisor;
};

// compressed-tensors replaces a scale of zero by T's epsilon.
template <Dtype T>
HWY_INLINE FloatScales range_scales(Floats peak, float code_range) {
  constexpr float kEpsilon = T == Dtype::BF16 ? 0x1p-7F : T == Dtype::F16 ? 0x1p-10F : 0x1p-23F;
  const Floats scale = round_to<T>(peak / floats(code_range));
  return {hn::IfThenElse(scale == floats(0), floats(kEpsilon), scale)};
}

// Division by a power of two is exact, so rounding the quotient to T can change its code only by
// underflowing to -0, which loses the sign.
template <Dtype T>
HWY_INLINE Words exact_e2m1_code(Floats quotient) {
  return e2m1_code(quotient, T == Dtype::BF16 ? -0x1p-134F : T == Dtype::F16 ? -0x1p-25F : 0);
}

template <Dtype T>
struct Fp8Rule {
  static HWY_INLINE FloatScales scales(Floats peak) { return range_scales<T>(peak, 448); }
  static HWY_INLINE Words code(Floats quotient) { return e4m3_code(round_to<T>(quotient)); }
};

template <Dtype T>
struct IntegerRule {
  float half;  // 2^(bits - 1).

  HWY_INLINE FloatScales scales(Floats peak) const { return range_scales<T>(peak, half - 0.5F); }

  HWY_INLINE Words code(Floats quotient) const {
    return integer_code(hn::Clamp(round_to<T>(quotient), floats(-half), floats(half - 1)), half);
  }
};

template <Dtype T>
struct Nvfp4Rule {
  float global_scale;

  HWY_INLINE ByteScales scales(Floats peak) const {
    constexpr uint32_t kOneEighth = 0x20;  // Stands in for a scale of zero.
    const Floats global = floats(global_scale);
    const Words nearest = e4m3_code(global * round_to<T>(peak / floats(6))) & words(0xFF);
    const Words stored = hn::IfThenElse(nearest == words(0), words(kOneEighth), nearest);
    return {e4m3_value(stored) / global, stored};
  }

  static HWY_INLINE Words code(Floats quotient) { return e2m1_code(quotient); }
};

template <Dtype T>
struct Mxfp4Rule {
  // From here the reference rounds the peak to infinity, and loses the whole group.
  static constexpr float kPeakLimit = T == Dtype::F16 ? 0x1.cp15F : 0x1.cp127F;

  // A quarter of the power of two below the peak, or above it from a mantissa of 1.75.
  static HWY_INLINE ByteScales scales(Floats peak) {
    Words power = (bits_of(peak) + words(0x200000)) & words(kExponentBits);
    if constexpr (T == Dtype::F16) {
      // The reference works on F16's own bits, where a subnormal has no exponent to round to,
      // and falls back on a scale of 1.
      power = hn::Max(power, bits_of(floats(0x1p-14F)));
      power = bits_of(hn::IfThenElse(peak < floats(0x1.8p-15F), floats(4), from_bits(power)));
    }
    const Floats divisor = hn::Max(from_bits(power) * floats(0.25F), floats(0x1p-127F));
    return {divisor, hn::ShiftRight<23>(bits_of(divisor))};
  }

  static HWY_INLINE Words code(Floats quotient) { return exact_e2m1_code<T>(quotient); }
};

template <Dtype T>
struct MlxNvfp4Rule {
  static HWY_INLINE ByteScales scales(Floats peak) {
    const Words stored = e4m3_code(round_to<T>(peak / floats(6))) & words(0xFF);
    const Floats scale = e4m3_value(stored);
    // Under a scale of zero every code is zero.
    const Floats infinity = floats(std::numeric_limits<float>::infinity());
    return {hn::IfThenElse(scale == floats(0), infinity, scale), stored};
  }

  static HWY_INLINE Words code(Floats quotient) { return e2m1_code(round_to<T>(quotient)); }
};

// The smallest power of two that is at least T(peak / largest_code). Below 2^-127, which E8M0
// cannot hold, MLX's byte wraps around, and so does this one.
template <Dtype T>
HWY_INLINE ByteScales mlx_power_scales(Floats peak, float largest_code) {
  const Floats exact = round_to<T>(peak / floats(largest_code));
  // Lifts subnormals to where the exponent field means what it says.
  const auto tiny = exact < floats(0x1p-64F);
  const Floats lift = hn::IfThenElse(tiny, floats(0x1p64F), floats(1));
  const Words lifted = (bits_of(exact * lift) + words(0x7FFFFF)) & words(kExponentBits);
  const Words stored = hn::ShiftRight<23>(lifted - bits_of(lift) + bits_of(floats(1)));
  const auto zero = exact == floats(0);
  return {hn::IfThenElse(zero, floats(1), from_bits(lifted) / lift),
          hn::IfThenZeroElse(hn::RebindMask(WordTag(), zero), stored)};
}

template <Dtype T>
struct MlxMxfp4Rule {
  static HWY_INLINE ByteScales scales(Floats peak) { return mlx_power_scales<T>(peak, 6); }
  static HWY_INLINE Words code(Floats quotient) { return exact_e2m1_code<T>(quotient); }
};

template <Dtype T>
struct MlxMxfp8Rule {
  static HWY_INLINE ByteScales scales(Floats peak) { return mlx_power_scales<T>(peak, 448); }
  // The quotient is exact in T wherever E4M3 can tell.
  static HWY_INLINE Words code(Floats quotient) { return e4m3_code(quotient); }
};

}  // namespace graftfs::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
