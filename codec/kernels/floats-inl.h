// Vectors of F32 that are loaded from, rounded to and stored as BF16, F16 or F32, with the same
// bits on every target. Pointers need no alignment.

// Highway includes this file once for each target.
#if defined(GRAFTFS_KERNELS_FLOATS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAFTFS_KERNELS_FLOATS_INL_H
#undef GRAFTFS_KERNELS_FLOATS_INL_H
#else
#define GRAFTFS_KERNELS_FLOATS_INL_H
#endif

#include <hwy/highway.h>

#include <bit>
#include <cstring>
#include <type_traits>

#include "base/bytes.h"
#include "base/error.h"
#include "codec/dtype.h"

// Elsewhere Highway converts F16 in software, which truncates and knows no infinity.
#undef GRAFTFS_NATIVE_F16
#define GRAFTFS_NATIVE_F16 \
  ((HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2) || (HWY_ARCH_ARM_A64 && HWY_TARGET == HWY_NEON))

HWY_BEFORE_NAMESPACE();
namespace graftfs::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::ScalableTag<float>;
using IntTag = hn::Rebind<int32_t, FloatTag>;
using WordTag = hn::Rebind<uint32_t, FloatTag>;
using Floats = hn::Vec<FloatTag>;
using Ints = hn::Vec<IntTag>;
using Words = hn::Vec<WordTag>;

inline constexpr size_t kLanes = hn::MaxLanes(FloatTag());
inline constexpr uint32_t kSignBit = 0x80000000;
inline constexpr uint32_t kExponentBits = 0x7F800000;

template <Dtype T>
inline constexpr size_t kWidth = T == Dtype::F32 ? 4 : 2;

template <Dtype T>
using DtypeTag = std::integral_constant<Dtype, T>;

// Makes a dtype a template argument: `body` is `[&]<Dtype T>(DtypeTag<T>) HWY_ATTR { ... }`.
template <typename Body>
HWY_INLINE auto with_plain_float(Dtype dtype, const Body& body) {
  if (dtype == Dtype::BF16) return body(DtypeTag<Dtype::BF16>());
  if (dtype == Dtype::F16) return body(DtypeTag<Dtype::F16>());
  if (dtype != Dtype::F32) fail("expected BF16, F16 or F32, not {}", dtype_name(dtype));
  return body(DtypeTag<Dtype::F32>());
}

HWY_INLINE Floats floats(float value) { return hn::Set(FloatTag(), value); }
HWY_INLINE Words words(uint32_t value) { return hn::Set(WordTag(), value); }
HWY_INLINE Words bits_of(Floats values) { return hn::BitCast(WordTag(), values); }
HWY_INLINE Floats from_bits(Words bits) { return hn::BitCast(FloatTag(), bits); }
HWY_INLINE Floats load_aligned(const float* from) { return hn::Load(FloatTag(), from); }
HWY_INLINE void store_aligned(Floats values, float* to) { hn::Store(values, FloatTag(), to); }

// Highway's scalar Abs keeps the sign of -0.
HWY_INLINE Floats magnitude_of(Floats values) {
  return from_bits(bits_of(values) & words(~kSignBit));
}

// kLanes unsigned integers of type Lane, each in a 32-bit lane.
template <typename Lane>
HWY_INLINE Words load_unsigned(const std::byte* from) {
  const hn::Rebind<Lane, FloatTag> tag;
  return hn::PromoteTo(WordTag(), hn::LoadU(tag, reinterpret_cast<const Lane*>(from)));
}

// Stores the low bits of each lane.
template <typename Lane>
HWY_INLINE void store_unsigned(Words values, std::byte* to) {
  const hn::Rebind<Lane, FloatTag> tag;
  hn::StoreU(hn::TruncateTo(tag, values), tag, reinterpret_cast<Lane*>(to));
}

// The value of a float with no sign bit, `kMantissa` stored bits and exponent bias `kBias`.
template <int kMantissa, int kBias>
HWY_INLINE Floats small_float_value(Words code) {
  constexpr uint32_t kRebias = uint32_t{127 - kBias} << 23;
  const Floats normal = from_bits(hn::ShiftLeft<23 - kMantissa>(code) + words(kRebias));
  // A subnormal was just given a leading one. The corrected value is the smaller only for those.
  return hn::Min(normal, normal + normal - from_bits(words(kRebias + (1U << 23))));
}

// The inverse, with ties to even, for a magnitude that the format can hold. Only the low 23 bits
// of the result are the code.
template <int kMantissa, int kBias>
HWY_INLINE Words small_float_code(Floats magnitude) {
  constexpr int kDropped = 23 - kMantissa;
  constexpr uint32_t kSmallestNormal = uint32_t{128 - kBias} << 23;
  const Words exponent = hn::Max(bits_of(magnitude) & words(kExponentBits), words(kSmallestNormal));
  // Adding a number whose last place is the format's step leaves the count of steps there.
  const Words steps = bits_of(magnitude + from_bits(exponent + words(uint32_t{kDropped} << 23)));
  return steps + hn::ShiftRight<kDropped>(exponent - words(kSmallestNormal));
}

#if GRAFTFS_NATIVE_F16

using F16Tag = hn::Rebind<hwy::float16_t, FloatTag>;

HWY_INLINE Floats load_f16(const std::byte* from) {
  const hn::Rebind<uint16_t, FloatTag> tag;
  const auto bits = hn::LoadU(tag, reinterpret_cast<const uint16_t*>(from));
  return hn::PromoteTo(FloatTag(), hn::BitCast(F16Tag(), bits));
}

HWY_INLINE void store_f16(Floats values, std::byte* to) {
  const hn::Rebind<uint16_t, FloatTag> tag;
  hn::StoreU(hn::BitCast(tag, hn::DemoteTo(F16Tag(), values)), tag,
             reinterpret_cast<uint16_t*>(to));
}

HWY_INLINE Floats round_to_f16(Floats values) {
  return hn::PromoteTo(FloatTag(), hn::DemoteTo(F16Tag(), values));
}

#else

HWY_INLINE Floats f16_value(Words bits) {
  const Words code = bits & words(0x7FFF);
  const Words special = hn::IfThenElseZero(code > words(0x7BFF), words(kExponentBits));
  const Words sign = hn::ShiftLeft<16>(bits ^ code);
  return from_bits(bits_of(small_float_value<10, 15>(code)) | special | sign);
}

HWY_INLINE Words f16_bits(Floats values) {
  // 65536 has the code of infinity.
  const Words code = small_float_code<10, 15>(hn::Min(magnitude_of(values), floats(65536)));
  return (code & words(0x7FFF)) | hn::ShiftRight<16>(bits_of(values) & words(kSignBit));
}

HWY_INLINE Floats load_f16(const std::byte* from) {
  return f16_value(load_unsigned<uint16_t>(from));
}

HWY_INLINE void store_f16(Floats values, std::byte* to) {
  store_unsigned<uint16_t>(f16_bits(values), to);
}

HWY_INLINE Floats round_to_f16(Floats values) { return f16_value(f16_bits(values)); }

#endif

// The upper half of each lane is the nearest BF16. Highway's own demotion truncates.
HWY_INLINE Words carry_into_bf16(Floats values) {
  const Words bits = bits_of(values);
  return bits + words(0x7FFF) + (hn::ShiftRight<16>(bits) & words(1));
}

template <Dtype T>
HWY_INLINE Floats load(const std::byte* from) {
  if constexpr (T == Dtype::BF16)
    return from_bits(hn::ShiftLeft<16>(load_unsigned<uint16_t>(from)));
  else if constexpr (T == Dtype::F16)
    return load_f16(from);
  else
    return hn::LoadU(FloatTag(), reinterpret_cast<const float*>(from));
}

// Rounding, here and in `store`, is to nearest with ties to even. It overflows to infinity, but
// may lose a NaN: show the values to a Peak first.
template <Dtype T>
HWY_INLINE Floats round_to(Floats values) {
  if constexpr (T == Dtype::BF16)
    return from_bits(carry_into_bf16(values) & words(0xFFFF0000));
  else if constexpr (T == Dtype::F16)
    return round_to_f16(values);
  else
    return values;
}

template <Dtype T>
HWY_INLINE void store(Floats values, std::byte* to) {
  if constexpr (T == Dtype::BF16)
    store_unsigned<uint16_t>(hn::ShiftRight<16>(carry_into_bf16(values)), to);
  else if constexpr (T == Dtype::F16)
    store_f16(values, to);
  else
    hn::StoreU(values, FloatTag(), reinterpret_cast<float*>(to));
}

// Spare lanes repeat the first element, so they trip no check of their own.
inline HWY_NOINLINE void pad_to_vector(const std::byte* from, size_t count, size_t width,
                                       std::byte* to) {
  for (size_t i = 0; i < kLanes; ++i)
    std::memcpy(to + i * width, from + (i < count ? i : 0) * width, width);
}

// These two move only the first `count` lanes, from 1 to kLanes.
template <Dtype T>
HWY_INLINE Floats load(const std::byte* from, size_t count) {
  if (HWY_LIKELY(count >= kLanes)) return load<T>(from);
  std::byte padded[kLanes * kWidth<T>];
  pad_to_vector(from, count, kWidth<T>, padded);
  return load<T>(padded);
}

template <Dtype T>
HWY_INLINE void store(Floats values, std::byte* to, size_t count) {
  if (HWY_LIKELY(count >= kLanes)) return store<T>(values, to);
  std::byte padded[kLanes * kWidth<T>];
  store<T>(values, padded);
  std::memcpy(to, padded, count * kWidth<T>);
}

// Calls `body(first, lanes)` until `count` elements are covered; only the last call may have
// fewer than kLanes. Mark the lambda GRAFTFS_INLINE, so that whole vectors test nothing.
#define GRAFTFS_INLINE HWY_ATTR __attribute__((always_inline))
template <typename Body>
HWY_INLINE void for_each_vector(size_t count, const Body& body) {
  size_t first = 0;
  for (; first + kLanes <= count; first += kLanes) body(first, kLanes);
  if (first < count) body(first, count - first);
}

// The largest magnitude seen. It compares bits, by which infinity and NaN exceed every number.
class Peak {
 public:
  HWY_INLINE Peak() : bits_(hn::Zero(IntTag())) {}

  HWY_INLINE void add(Floats values) {
    bits_ = hn::Max(bits_, hn::BitCast(IntTag(), magnitude_of(values)));
  }

  HWY_INLINE Floats lanes() const { return hn::BitCast(FloatTag(), bits_); }

  HWY_INLINE float value() const {
    return std::bit_cast<float>(hn::GetLane(hn::MaxOfLanes(IntTag(), bits_)));
  }

  // Whether everything seen is finite, also once rounded to T.
  template <Dtype T>
  HWY_INLINE bool fits() const {
    constexpr uint32_t kOverflow = T == Dtype::BF16  ? 0x7F7F8000
                                   : T == Dtype::F16 ? 0x477FF000
                                                     : kExponentBits;
    return std::bit_cast<uint32_t>(value()) < kOverflow;
  }

 private:
  Ints bits_;
};

}  // namespace graftfs::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
