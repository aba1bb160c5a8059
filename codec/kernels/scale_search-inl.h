// How the K-quants choose a sub-block's scale. Every sum runs in index order, every product from
// left to right, and the earlier of two equal candidates wins, since the bytes depend on all that.

#if defined(GRAFTFS_KERNELS_SCALE_SEARCH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAFTFS_KERNELS_SCALE_SEARCH_INL_H
#undef GRAFTFS_KERNELS_SCALE_SEARCH_INL_H
#else
#define GRAFTFS_KERNELS_SCALE_SEARCH_INL_H
#endif

#include "codec/kernels/sub_blocks-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graftfs::HWY_NAMESPACE {

// Adding this leaves the nearest integer in the low bits.
inline constexpr float kRounder = 0x1.8p23F;
// The symmetric searches take anything smaller for zero.
inline constexpr float kNegligible = 1e-15F;

// The nearest integer within bounds. Like ggml, it reads only the sum's fraction, which decides the
// codes of values so small that a reciprocal overflows.
HWY_INLINE Floats nearest_level(Floats value, float least, float most) {
  const Words sum = bits_of(value + floats(kRounder));
  const Floats wrapped = from_bits(hn::OrAnd(bits_of(floats(0x1p23F)), sum, words(0x7FFFFF)));
  return hn::Min(hn::Max(wrapped, floats(kRounder + least)), floats(kRounder + most)) -
         floats(kRounder);
}

// Whether the CPU's own rounding gives what nearest_level does, for all values up to `farthest`.
// Highway's emulation of it misses near a half.
HWY_INLINE bool rounds_natively(Floats farthest) {
  return HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128 &&
         hn::AllTrue(FloatTag(), magnitude_of(farthest) < floats(0x1p21F));
}

HWY_INLINE int nearest_integer(float value) {
  return static_cast<int>(std::bit_cast<uint32_t>(value + kRounder) & 0x7FFFFF) - 0x400000;
}

// Values are about scale * level + offset. The levels came from (value - origin) * inverse.
struct Fit {
  Floats scale, offset, inverse, origin;
};

struct RangeSearch {
  float top;  // The highest level.
  float first_stretch;
  int rounds;
};

// Q2_K, Q4_K and Q5_K stretch the range by tenths of a level, and fit each result by weighted least
// squares.
template <size_t kSize>
class RangeFitter {
 public:
  // GCC would compile an implicit constructor without the NEON target.
  HWY_INLINE RangeFitter() : best_{floats(0), floats(0), floats(0), floats(0)}, proposed_(best_) {}

  HWY_INLINE void start(const Columns<kSize>& x, float top) {
    Floats squares = floats(0);
    least_ = floats(0);
    most_ = x[0];
    for (size_t i = 0; i < kSize; ++i) {
      squares += x[i] * x[i];
      least_ = hn::Min(least_, x[i]);
      most_ = hn::Max(most_, x[i]);
    }
    const Floats rms = kIsCoarse ? floats(0) : hn::Sqrt(squares / floats(kSize));
    sum_w_ = sum_x_ = floats(0);
    for (size_t i = 0; i < kSize; ++i) {
      weights_.set(i, rms + magnitude_of(x[i]));
      sum_w_ += weights_[i];
      sum_x_ += weights_[i] * x[i];
    }
    const auto is_flat = most_ == least_;
    const Floats inverse = hn::IfThenZeroElse(is_flat, floats(top) / (most_ - least_));
    best_ = {hn::IfThenZeroElse(is_flat, floats(1) / inverse), least_, inverse, least_};
    for (size_t i = 0; i < kSize; ++i)
      levels_.set(i, nearest_level(inverse * (x[i] - least_), 0, top));
    // Nothing beats an error of zero.
    least_error_ = hn::IfThenZeroElse(is_flat, error_of(x, best_));
  }

  // A round has two halves, so that one fitter's divisions can overlap another's sums.
  HWY_INLINE void propose(const Columns<kSize>& x, float range, float top) {
    const Floats origin = best_.offset, inverse = floats(range) / (most_ - origin);
    Floats sum_l = floats(0), sum_ll = floats(0), sum_lx = floats(0);
    const auto add_levels = [&](const auto& level_of) GRAFTFS_INLINE {
#pragma GCC unroll 4
      for (size_t i = 0; i < kSize; ++i) {
        const Floats level = level_of(inverse * (x[i] - origin));
        const Floats weighted = weights_[i] * level;
        sum_l += weighted;
        sum_ll += weighted * level;
        sum_lx += weighted * x[i];
        levels_.set(i, level);
      }
    };
    // The largest value comes out near `range`, so only the least can be far off.
    if (rounds_natively(inverse * (least_ - origin))) {
      add_levels([top](Floats value) GRAFTFS_INLINE {
        return hn::Round(hn::Clamp(value, floats(0), floats(top)));
      });
    } else {
      add_levels([top](Floats value) GRAFTFS_INLINE { return nearest_level(value, 0, top); });
    }
    determinant_ = sum_w_ * sum_ll - sum_l * sum_l;
    const Floats offset = (sum_ll * sum_x_ - sum_l * sum_lx) / determinant_;
    // The format has no positive offsets.
    const auto is_positive = offset > floats(0);
    const Floats scale = hn::IfThenElse(is_positive, sum_lx, sum_w_ * sum_lx - sum_x_ * sum_l) /
                         hn::IfThenElse(is_positive, sum_ll, determinant_);
    proposed_ = {scale, hn::IfThenZeroElse(is_positive, offset), inverse, origin};
  }

  HWY_INLINE void judge(const Columns<kSize>& x) {
    const Floats error = error_of(x, proposed_);
    const auto wins = hn::And(determinant_ > floats(0), error < least_error_);
    least_error_ = hn::IfThenElse(wins, error, least_error_);
    for (const auto field : {&Fit::scale, &Fit::offset, &Fit::inverse, &Fit::origin})
      best_.*field = hn::IfThenElse(wins, proposed_.*field, best_.*field);
  }

  const Fit& best() const { return best_; }

 private:
  // Q2_K weights each value by its magnitude alone, and does not square errors.
  static constexpr bool kIsCoarse = kSize == 16;

  HWY_INLINE Floats error_of(const Columns<kSize>& x, const Fit& fit) const {
    Floats error = floats(0);
#pragma GCC unroll 4
    for (size_t i = 0; i < kSize; ++i) {
      const Floats difference = fit.scale * levels_[i] + fit.offset - x[i];
      error += weights_[i] * (kIsCoarse ? magnitude_of(difference) : difference * difference);
    }
    return error;
  }

  Columns<kSize> weights_, levels_;
  Floats least_, most_, sum_w_, sum_x_, least_error_, determinant_;
  Fit best_, proposed_;
};

// Q6_K puts the extreme value near level -32, give or take some tenths, and weights each value by
// its square.
class SymmetricFitter {
 public:
  HWY_INLINE explicit SymmetricFitter(const Columns<16>& x)
      : x_(x), extreme_(x.extreme()), scale_(floats(0)), inverse_(scale_), gain_(scale_) {
    for (size_t i = 0; i < 16; ++i) {
      squares_.set(i, x[i] * x[i]);
      cubes_.set(i, squares_[i] * x[i]);
    }
  }

  // The inverse is 0 for a sub-block that is negligible.
  HWY_INLINE Fit fit() {
    try_together<0, -9, -8, -7, -6>();
    try_together<-5, -4, -3, -2, -1>();
    try_together<1, 2, 3, 4>();
    try_together<5, 6, 7, 8, 9>();
    const auto is_negligible = magnitude_of(extreme_) < floats(kNegligible);
    return {hn::IfThenZeroElse(is_negligible, scale_), floats(0),
            hn::IfThenZeroElse(is_negligible, inverse_), floats(0)};
  }

 private:
  // One candidate's sums would wait on each other, so several take turns.
  template <int... kTenths>
  HWY_INLINE void try_together() {
    constexpr size_t kCount = sizeof...(kTenths);
    constexpr int kAll[] = {kTenths...};
    const Floats inverses[] = {floats(-(32 + 0.1F * kTenths)) / extreme_...};
    Floats sum_lx[kCount], sum_ll[kCount];
#pragma GCC unroll 8
    for (size_t n = 0; n < kCount; ++n) sum_lx[n] = sum_ll[n] = floats(0);
    for (size_t i = 0; i < 16; ++i) {
#pragma GCC unroll 8
      for (size_t n = 0; n < kCount; ++n) {
        // No product exceeds 32 + tenths / 10 by more than rounding, so most need no bound.
        Floats level = inverses[n] * x_[i];
        if (kAll[n] >= -5) level = hn::Min(level, floats(31));
        if (kAll[n] >= 5) level = hn::Max(level, floats(-32));
        level = level + floats(kRounder) - floats(kRounder);
        sum_lx[n] += cubes_[i] * level;
        sum_ll[n] += squares_[i] * level * level;
      }
    }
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

  const Columns<16>& x_;
  Columns<16> squares_, cubes_;
  Floats extreme_, scale_, inverse_, gain_;
};

// Q3_K puts the extreme value at level -4, and then moves one level at a time while that improves
// the fit. Returns the scale. A negligible sub-block has 0, and the least level throughout.
HWY_INLINE Floats fit_by_sweeps(const Columns<16>& x, Columns<16>& levels) {
  const Floats extreme = x.extreme(), inverse = floats(-4) / extreme, zero = floats(0);
  Floats sum_lx = zero, sum_ll = zero;
  for (size_t i = 0; i < 16; ++i) {
    const Floats level = nearest_level(inverse * x[i], -4, 3), weight = x[i] * x[i];
    levels.set(i, level);
    sum_lx += weight * x[i] * level;
    sum_ll += weight * level * level;
  }
  // A further sweep changes nothing in a lane that has settled.
  bool has_moved = true;
  for (int sweep = 0; sweep < 5 && has_moved; ++sweep) {
    has_moved = false;
    for (size_t i = 0; i < 16; ++i) {
      const Floats old = levels[i], weight = x[i] * x[i], cube = weight * x[i];
      const Floats other_lx = sum_lx - cube * old, other_ll = sum_ll - weight * old * old;
      const Floats level = nearest_level(x[i] * other_ll / other_lx, -4, 3);
      const auto differs = hn::AndNot(level == old, other_lx > zero);
      if (hn::AllFalse(FloatTag(), differs)) continue;
      const Floats lx = other_lx + cube * level, ll = other_ll + weight * level * level;
      const auto wins =
          hn::And(hn::And(differs, ll > zero), lx * lx * sum_ll > sum_lx * sum_lx * ll);
      levels.set(i, hn::IfThenElse(wins, level, old));
      sum_lx = hn::IfThenElse(wins, lx, sum_lx);
      sum_ll = hn::IfThenElse(wins, ll, sum_ll);
      has_moved |= !hn::AllFalse(FloatTag(), wins);
    }
  }
  const auto is_negligible = magnitude_of(extreme) < floats(kNegligible);
  for (size_t i = 0; i < 16; ++i)
    levels.set(i, hn::IfThenElse(is_negligible, floats(-4), levels[i]));
  return hn::IfThenElseZero(hn::AndNot(is_negligible, sum_ll > zero), sum_lx / sum_ll);
}

}  // namespace graftfs::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
