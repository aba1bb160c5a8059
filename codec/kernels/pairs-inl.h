// BF16 values as they are stored, a pair in each 32-bit lane. Working on pairs takes half the loads
// and none of the shuffles that widening them in order does.

#if defined(GRAFTFS_KERNELS_PAIRS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAFTFS_KERNELS_PAIRS_INL_H
#undef GRAFTFS_KERNELS_PAIRS_INL_H
#else
#define GRAFTFS_KERNELS_PAIRS_INL_H
#endif

#include "codec/kernels/floats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graftfs::HWY_NAMESPACE {

// The values in a vector of pairs.
inline constexpr size_t kPairedLanes = 2 * kLanes;

HWY_INLINE Words load_pairs(const std::byte* from) { return bits_of(load<Dtype::F32>(from)); }
HWY_INLINE Floats even_of(Words pairs) { return from_bits(hn::ShiftLeft<16>(pairs)); }
HWY_INLINE Floats odd_of(Words pairs) { return from_bits(pairs & words(0xFFFF0000)); }
HWY_INLINE Words pair_magnitudes(Words pairs) { return pairs & words(0x7FFF7FFF); }

// Rounds as `store` does.
HWY_INLINE void store_pairs(Floats even, Floats odd, std::byte* to) {
  const Words low = hn::ShiftRight<16>(carry_into_bf16(even));
  store<Dtype::F32>(from_bits(low | bits_of(round_to<Dtype::BF16>(odd))), to);
}

// Compares each half of a lane alone, as a signed integer.
struct PickLargerHalves {
  HWY_INLINE Words operator()(Words a, Words b) const {
#if HWY_TARGET == HWY_SCALAR
    const auto larger = [&](int shift) {
      const auto x = static_cast<int16_t>(a.raw >> shift), y = static_cast<int16_t>(b.raw >> shift);
      return words(uint32_t{static_cast<uint16_t>(x > y ? x : y)} << shift);
    };
    return larger(0) | larger(16);
#else
    const hn::Repartition<int16_t, WordTag> tag;
    return hn::BitCast(WordTag(), hn::Max(hn::BitCast(tag, a), hn::BitCast(tag, b)));
#endif
  }

  HWY_INLINE Floats operator()(Floats a, Floats b) const {
    return from_bits((*this)(bits_of(a), bits_of(b)));
  }
};

HWY_INLINE Floats larger_of_pair(Words pairs) {
  return odd_of(PickLargerHalves()(pairs, hn::ShiftLeft<16>(pairs)));
}

// Shows `count` values to `peak`.
template <Dtype T>
HWY_INLINE void add_to_peak(const std::byte* values, size_t count, Peak& peak) {
  if constexpr (T == Dtype::BF16) {
    Words largest = words(0);
#pragma GCC unroll 4
    for (; count >= kPairedLanes; count -= kPairedLanes, values += kPairedLanes * kWidth<T>)
      largest = PickLargerHalves()(largest, pair_magnitudes(load_pairs(values)));
    peak.add(larger_of_pair(largest));
  }
  for_each_vector(count, [&](size_t i, size_t lanes)
                             GRAFTFS_INLINE { peak.add(load<T>(values + i * kWidth<T>, lanes)); });
}

}  // namespace graftfs::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
