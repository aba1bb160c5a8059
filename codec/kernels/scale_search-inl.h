// How ggml chooses a scale for levels without an offset. Every sum runs in index order, every
// product from left to right, and the earlier of two equal candidates wins, since the bytes depend
// on all that.

#if defined(GRAFTFS_KERNELS_SCALE_SEARCH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAFTFS_KERNELS_SCALE_SEARCH_INL_H
#undef GRAFTFS_KERNELS_SCALE_SEARCH_INL_H
#else
#define GRAFTFS_KERNELS_SCALE_SEARCH_INL_H
#endif

#include <algorithm>
#include <limits>
#include <utility>

#include "codec/kernels/sub_blocks-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graftfs::HWY_NAMESPACE {

// The searches here take anything smaller for zero.
inline constexpr float kNegligible = 1e-15F;
// Highway's emulation of rounding misses near a half.
inline constexpr bool kRoundsNatively = HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128;

// The nearest integer, for magnitudes up to 2^22.
HWY_INLINE Floats nearest_whole(Floats value) {
  return kRoundsNatively ? hn::Round(value) : value + floats(kRounder) - floats(kRounder);
}

// For bounds that are not negative. It compares bits, which leaves the CPU's adders free.
HWY_INLINE Floats clamped(Floats value, float least, float most) {
  const auto as_ints = [](Floats lanes) GRAFTFS_INLINE { return hn::BitCast(IntTag(), lanes); };
  return hn::BitCast(FloatTag(),
                     hn::Clamp(as_ints(value), as_ints(floats(least)), as_ints(floats(most))));
}

// The nearest integer within bounds. Like ggml, it reads only the sum's fraction, which decides the
// codes of values so small that a reciprocal overflows.
HWY_INLINE Floats nearest_level(Floats value, float least, float most) {
  const Words sum = bits_of(value + floats(kRounder));
  const Floats wrapped = from_bits(hn::OrAnd(bits_of(floats(0x1p23F)), sum, words(0x7FFFFF)));
  return clamped(wrapped, kRounder + least, kRounder + most) - floats(kRounder);
}

// Values are about scale * level, with levels from -half to half - 1.
struct SymmetricFit {
  // A negligible sub-block has an inverse of 0, and the least level throughout.
  HWY_INLINE Floats level(Floats value, float half) const {
    const Floats most = hn::IfThenElse(inverse == floats(0), floats(-half), floats(half - 1));
    return nearest_whole(hn::Clamp(inverse * value, floats(-half), most));
  }

  Floats scale, inverse;
};

// Puts the extreme value at the least level, unless its magnitude is below `negligible`.
HWY_INLINE SymmetricFit fit_extreme(ColumnSpan x, float half, float negligible) {
  const Floats extreme = extreme_of(x);
  const Floats inverse =
      hn::IfThenZeroElse(magnitude_of(extreme) < floats(negligible), floats(-half) / extreme);
  return {reciprocal_or_zero(inverse), inverse};
}

// Puts the extreme value near the least level, give or take some tenths.
class SymmetricFitter {
 public:
  HWY_INLINE SymmetricFitter(ColumnSpan x, ColumnSpan weights, float half)
      : x_(x),
        weights_(weights),
        half_(half),
        extreme_(extreme_of(x)),
        scale_(floats(0)),
        inverse_(scale_),
        gain_(scale_) {
    for (size_t i = 0; i < x.size; ++i) weighted_x_.set(i, weights[i] * x[i]);
  }

  HWY_INLINE SymmetricFit fit() {
    try_together<0, -9, -8, -7>();
    try_together<-6, -5, -4, -3>();
    try_together<-2, -1, 1, 2>();
    try_together<3, 4, 5, 6>();
    try_together<7, 8, 9>();
    const auto is_negligible = magnitude_of(extreme_) < floats(kNegligible);
    return {hn::IfThenZeroElse(is_negligible, scale_), hn::IfThenZeroElse(is_negligible, inverse_)};
  }

 private:
  // One candidate's sums would wait on each other, so several take turns.
  template <int... kTenths>
  HWY_INLINE void try_together() {
    constexpr size_t kCount = sizeof...(kTenths);
    constexpr int kAll[] = {kTenths...};
    const Floats inverses[] = {floats(-(half_ + 0.1F * kTenths)) / extreme_...};
    Floats sum_lx[kCount], sum_ll[kCount];
#pragma GCC unroll 8
    for (size_t n = 0; n < kCount; ++n) sum_lx[n] = sum_ll[n] = floats(0);
    for (size_t i = 0; i < x_.size; ++i) {
#pragma GCC unroll 8
      for (size_t n = 0; n < kCount; ++n) {
        // No product exceeds half + tenths / 10 by more than rounding, so most need no bound.
        Floats level = inverses[n] * x_[i];
        if (kAll[n] >= -5) level = hn::Min(level, floats(half_ - 1));
        if (kAll[n] >= 5) level = hn::Max(level, floats(-half_));
        level = nearest_whole(level);
        sum_lx[n] += weighted_x_[i] * level;
        sum_ll[n] += weights_[i] * level * level;
      }
    }
    if (kAll[0] == 0) inverse_ = inverses[0];
#pragma GCC unroll 8
    for (size_t n = 0; n < kCount; ++n) {
      auto wins = sum_ll[n] > floats(0);
      if (kAll[n] != 0) wins = hn::And(wins, sum_lx[n] * sum_lx[n] > gain_ * sum_ll[n]);
      const Floats scale = sum_lx[n] / sum_ll[n];
      scale_ = hn::IfThenElse(wins, scale, scale_);
      gain_ = hn::IfThenElse(wins, scale * sum_lx[n], gain_);
      inverse_ = hn::IfThenElse(wins, inverses[n], inverse_);
    }
  }

  ColumnSpan x_, weights_;
  float half_;
  Floats extreme_, scale_, inverse_, gain_;
  Columns<32> weighted_x_;
};

inline HWY_NOINLINE SymmetricFit fit_symmetric(ColumnSpan x, ColumnSpan weights, float half) {
  return SymmetricFitter(x, weights, half).fit();
}

// Moves single levels, from `least` to `most`, while that improves the fit, in up to five sweeps
// over each sub-block of `size` values. Gives the sub-blocks' scales.
inline HWY_NOINLINE void sweep_levels(ColumnSpan x, ColumnSpan weights, size_t size, float least,
                                      float most, float* level_lanes, PerSubBlock& scales) {
  const size_t count = x.size / size;
  const ColumnSpan levels{level_lanes, x.size};
  const Floats zero = floats(0);
  // ggml tests the sum of the others' squares only if no level is negative.
  const Floats least_ll = floats(least == 0 ? 0 : -std::numeric_limits<float>::infinity());
  PerSubBlock sums_lx, sums_ll, others_lx, others_ll, proposed;
  size_t settles_at[kLaneValues / 16];

  for (size_t sub = 0; sub < count; ++sub) {
    Floats sum_lx = zero, sum_ll = zero;
    for (size_t i = sub * size; i < (sub + 1) * size; ++i) {
      sum_lx += weights[i] * x[i] * levels[i];
      sum_ll += weights[i] * levels[i] * levels[i];
    }
    sums_lx.set(sub, sum_lx);
    sums_ll.set(sub, sum_ll);
    settles_at[sub] = size;
  }
  // A sub-block has settled once each place has had a turn since its last move. Its steps wait on
  // each other, so the sub-blocks take turns. Sets of them, as bits, spare the CPU branches that it
  // could not predict.
  uint32_t unsettled = (1U << count) - 1;
  for (size_t step = 0; step < 5 * size && unsettled != 0; ++step) {
    const size_t place = step % size;
    const auto for_each_of = [&](uint32_t set, const auto& body) GRAFTFS_INLINE {
      for (; set != 0; set &= set - 1) {
        const size_t sub = std::countr_zero(set);
        body(sub, sub * size + place);
      }
    };
    for_each_of(unsettled, [&](size_t sub, size_t i) GRAFTFS_INLINE {
      const Floats other_lx = sums_lx[sub] - weights[i] * x[i] * levels[i];
      const Floats other_ll = sums_ll[sub] - weights[i] * levels[i] * levels[i];
      proposed.set(sub, x[i] * other_ll / other_lx);
      others_lx.set(sub, other_lx);
      others_ll.set(sub, other_ll);
    });
    uint32_t movable = 0;
    for_each_of(std::exchange(unsettled, 0), [&](size_t sub, size_t i) GRAFTFS_INLINE {
      const Floats level = nearest_level(proposed[sub], least, most);
      proposed.set(sub, level);
      const auto moves = hn::AndNot(level == levels[i], others_lx[sub] > zero);
      movable |= uint32_t{!hn::AllFalse(FloatTag(), moves)} << sub;
      // A last turn to spare saves the next step from waiting for this one.
      unsettled |= uint32_t{step < settles_at[sub]} << sub;
    });
    for_each_of(movable, [&](size_t sub, size_t i) GRAFTFS_INLINE {
      const Floats old = levels[i], level = proposed[sub];
      const Floats sum_lx = sums_lx[sub], lx = others_lx[sub] + weights[i] * x[i] * level;
      const Floats sum_ll = sums_ll[sub], ll = others_ll[sub] + weights[i] * level * level;
      const auto has_fit =
          hn::And(hn::And(others_lx[sub] > zero, others_ll[sub] > least_ll), ll > zero);
      const auto wins =
          hn::And(hn::AndNot(level == old, has_fit), lx * lx * sum_ll > sum_lx * sum_lx * ll);
      store_aligned(hn::IfThenElse(wins, level, old), level_lanes + i * kLanes);
      sums_lx.set(sub, hn::IfThenElse(wins, lx, sum_lx));
      sums_ll.set(sub, hn::IfThenElse(wins, ll, sum_ll));
      const size_t has_moved = hn::AllFalse(FloatTag(), wins) ? 0 : 1;
      settles_at[sub] = std::max(settles_at[sub], has_moved * (step + size));
    });
  }
  for (size_t sub = 0; sub < count; ++sub)
    scales.set(sub, hn::IfThenElseZero(sums_ll[sub] > zero, sums_lx[sub] / sums_ll[sub]));
}

// Gives numbers their multiples, up to `top`, of the step that it returns. A negative one gets 0.
// In ggml it wraps around, which spoils the whole block.
inline HWY_NOINLINE Floats fit_positive(ColumnSpan x, ColumnSpan weights, float top,
                                        PerSubBlock& multiples) {
  const Floats most = range_of(x).most;
  Floats best = floats(0), least_error = floats(0);
  for (const int tenths : {0, -4, -3, -2, -1, 1, 2, 3, 4}) {
    const Floats inverse = floats(0.1F * static_cast<float>(tenths) + top) / most;
    const Floats step = floats(1) / inverse;
    Floats error = floats(0);
    for (size_t i = 0; i < x.size; ++i) {
      const Floats difference = x[i] - step * nearest_level(inverse * x[i], 0, top);
      error += weights[i] * difference * difference;
    }
    const auto wins = error < least_error;
    best = tenths == 0 ? inverse : hn::IfThenElse(wins, inverse, best);
    least_error = tenths == 0 ? error : hn::IfThenElse(wins, error, least_error);
  }
  best = hn::IfThenZeroElse(most < floats(kNegligible), best);
  for (size_t i = 0; i < x.size; ++i) multiples.set(i, nearest_level(best * x[i], 0, top));
  PerSubBlock steps;
  sweep_levels(x, weights, x.size, 0, top, multiples.values, steps);
  return steps[0];
}

}  // namespace graftfs::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
