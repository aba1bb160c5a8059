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
#include <utility>

#include "codec/kernels/sub_blocks-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graftfs::HWY_NAMESPACE {

// Adding this leaves the nearest integer in the low bits.
inline constexpr float kRounder = 0x1.8p23F;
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
  return hn::BitCast(FloatTag(), hn::Clamp(as_ints(value), as_ints(floats(least)), as_ints(floats(most))));
}

// The nearest integer within bounds. Like ggml, it reads only the sum's fraction, which decides the
// codes of values so small that a reciprocal overflows.
HWY_INLINE Floats nearest_level(Floats value, float least, float most) {
  const Words sum = bits_of(value + floats(kRounder));
  const Floats wrapped = from_bits(hn::OrAnd(bits_of(floats(0x1p23F)), sum, words(0x7FFFFF)));
  return clamped(wrapped, kRounder + least, kRounder + most) -
         floats(kRounder);
}

// Values are about scale * level, with levels from -half to half - 1.
struct SymmetricFit {
  // A negligible sub-block has an inverse of 0, and the least level throughout.
  HWY_INLINE Floats level(Floats value, float half) const {
    return hn::IfThenElse(inverse == floats(0), floats(-half),
                          nearest_level(inverse * value, -half, half - 1));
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

// Moves one level at a time while that improves the fit, in up to five sweeps over each sub-block.
// A sub-block's steps wait on each other, so all the sub-blocks take turns.
class LevelSweeper {
 public:
  // The levels, from `least` to `most`, are changed where they are.
  HWY_INLINE LevelSweeper(ColumnSpan x, ColumnSpan weights, float* levels, size_t size, float least,
                          float most)
      : x_(x), weights_(weights), levels_(levels), size_(size), least_(least), most_(most) {}

  // Gives each sub-block's scale.
  HWY_NOINLINE void sweep(PerSubBlock& scales) {
    const size_t count = x_.size / size_;
    size_t settles_at[kLaneValues / 16];
    for (size_t sub = 0; sub < count; ++sub) {
      start(sub);
      settles_at[sub] = size_;
    }
    // A sub-block has settled once each place has had a turn since its last move. Sets of
    // sub-blocks, as bits, spare the CPU branches that it could not predict.
    uint32_t unsettled = (1U << count) - 1;
    for (size_t step = 0; step < 5 * size_ && unsettled != 0; ++step) {
      const size_t place = step % size_;
      uint32_t movable = 0;
      for (uint32_t left = std::exchange(unsettled, 0); left != 0; left &= left - 1) {
        const size_t sub = std::countr_zero(left);
        unsettled |= uint32_t{step < settles_at[sub]} << sub;
        movable |= uint32_t{propose(sub, sub * size_ + place)} << sub;
      }
      for (; movable != 0; movable &= movable - 1) {
        const size_t sub = std::countr_zero(movable);
        const size_t if_moved = size_t{judge(sub, sub * size_ + place)} * (step + size_);
        settles_at[sub] = std::max(settles_at[sub], if_moved);
      }
    }
    for (size_t sub = 0; sub < count; ++sub)
      scales.set(sub, hn::IfThenElseZero(sums_ll_[sub] > floats(0), sums_lx_[sub] / sums_ll_[sub]));
  }

 private:
  

  HWY_INLINE Floats level_at(size_t i) const { return load_aligned(levels_ + i * kLanes); }

  HWY_INLINE void start(size_t sub) {
    Floats sum_lx = floats(0), sum_ll = floats(0);
    for (size_t i = sub * size_; i < (sub + 1) * size_; ++i) {
      sum_lx += weights_[i] * x_[i] * level_at(i);
      sum_ll += weights_[i] * level_at(i) * level_at(i);
    }
    sums_lx_.set(sub, sum_lx);
    sums_ll_.set(sub, sum_ll);
  }

  // Fits the other values, and returns whether that fit gives this one another level in any lane.
  HWY_INLINE bool propose(size_t sub, size_t i) {
    const Floats old = level_at(i), weight = weights_[i];
    const Floats other_lx = sums_lx_[sub] - weight * x_[i] * old;
    const Floats other_ll = sums_ll_[sub] - weight * old * old;
    auto has_fit = other_lx > floats(0);
    if (least_ == 0) has_fit = hn::And(has_fit, other_ll > floats(0));
    const Floats level =
        hn::IfThenElse(has_fit, nearest_level(x_[i] * other_ll / other_lx, least_, most_), old);
    others_lx_.set(sub, other_lx);
    others_ll_.set(sub, other_ll);
    proposed_.set(sub, level);
    return !hn::AllTrue(FloatTag(), level == old);
  }

  // Returns whether any lane took its proposal.
  HWY_INLINE bool judge(size_t sub, size_t i) {
    const Floats old = level_at(i), level = proposed_[sub];
    const Floats sum_lx = sums_lx_[sub], lx = others_lx_[sub] + weights_[i] * x_[i] * level;
    const Floats sum_ll = sums_ll_[sub], ll = others_ll_[sub] + weights_[i] * level * level;
    const auto wins =
        hn::And(hn::AndNot(level == old, ll > floats(0)), lx * lx * sum_ll > sum_lx * sum_lx * ll);
    store_aligned(hn::IfThenElse(wins, level, old), levels_ + i * kLanes);
    sums_lx_.set(sub, hn::IfThenElse(wins, lx, sum_lx));
    sums_ll_.set(sub, hn::IfThenElse(wins, ll, sum_ll));
    return !hn::AllFalse(FloatTag(), wins);
  }

  ColumnSpan x_, weights_;
  float* levels_;
  size_t size_;
  float least_, most_;
  PerSubBlock sums_lx_, sums_ll_, others_lx_, others_ll_, proposed_;
};

// Gives numbers that are not negative their multiples, up to `top`, of the step that it returns.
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
  LevelSweeper(x, weights, multiples.values, x.size, 0, top).sweep(steps);
  return steps[0];
}

}  // namespace graftfs::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
