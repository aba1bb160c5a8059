// The values that a group's codes can stand for, as a search for its scale sees them: where to
// start, which code is nearest, and how scales are stored.

#if defined(GRAFTFS_KERNELS_GRIDS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAFTFS_KERNELS_GRIDS_INL_H
#undef GRAFTFS_KERNELS_GRIDS_INL_H
#else
#define GRAFTFS_KERNELS_GRIDS_INL_H
#endif

#include "codec/kernels/codes-inl.h"
#include "codec/quantize.h"

HWY_BEFORE_NAMESPACE();
namespace graftfs::HWY_NAMESPACE {

enum class GridKind : uint8_t { Integer, Affine, E2M1 };

inline constexpr unsigned kMostTrials = 9;

// A group in each lane. The scale includes any global one.
struct Grid {
  Floats scale, bias;
};

// Under a scale of zero, any code will do.
HWY_INLINE Floats inverse_of(Floats scale) {
  return hn::IfThenZeroElse(scale == floats(0), floats(1) / scale);
}

template <GridKind kKind>
class Grids {
 public:
  // How often the best trial is fitted again.
  static constexpr unsigned kRefits = kKind == GridKind::Affine    ? 2
                                      : kKind == GridKind::Integer ? 1
                                                                   : 0;

  Grids(const GroupRun& run, const ScaleSearch& search)
      : search_(search),
        scales_(run.scales),
        half_(static_cast<float>(1U << (run.bits - 1))),
        global_inverse_(1 / search.global_scale),
        peak_limit_(run.dtype == Dtype::F16 ? 0x1p13F : 0x1p40F),
        ladder_(ladder_of(run.bits, search.scale_dtype)) {}

  HWY_INLINE Floats half() const { return floats(half_); }

  unsigned trials() const {
    return kKind == GridKind::Affine ? ladder_.rungs * ladder_.rungs : ladder_.rungs;
  }

  // Beyond these bounds, squares would leave F32's range, or decoded values that of F16.
  HWY_INLINE auto can_search(Floats low, Floats high) const {
    const Floats peak = hn::Max(high, hn::Neg(low));
    return hn::And(peak > floats(0x1p-40F), peak < floats(peak_limit_));
  }

  // The grid that a trial starts from, for values from `low` to `high`.
  HWY_INLINE Grid start(unsigned trial, Floats low, Floats high) const {
    const auto rung = [&](unsigned place) GRAFTFS_INLINE {
      return floats(ladder_.first + ladder_.step * static_cast<float>(place));
    };
    if constexpr (kKind == GridKind::Affine) {
      const Floats per_code = floats(1 / (2 * half_ - 1)), step = (high - low) * per_code;
      const Floats from = low + step * rung(trial / ladder_.rungs);
      const Floats to = high - step * rung(trial % ladder_.rungs);
      return {stored_scale((to - from) * per_code), from};
    } else {
      const float above = kKind == GridKind::E2M1 ? 6 : half_ - 1;
      const float below = kKind == GridKind::E2M1 ? 6 : half_;
      const Floats unclipped = hn::Max(high * floats(1 / above), low * floats(-1 / below));
      return {stored_scale(unclipped * rung(trial)), floats(0)};
    }
  }

  // The multiple of the scale that is nearest to (value - bias) / scale. Integers are counted from
  // the middle code, which keeps sums small, and E2M1 takes magnitudes.
  HWY_INLINE Floats nearest(Floats quotient) const {
    if constexpr (kKind == GridKind::E2M1) {
      return nearest_small_float<1>(hn::Min(quotient, floats(6)), 1);
    } else {
      // The last place of such a sum is worth 1. Its bits are quicker to clamp than a float.
      const Floats whole = floats(0x1.8p23F);
      const Floats middle = kKind == GridKind::Affine ? whole + half() : whole;
      const auto ints = [](Floats x) GRAFTFS_INLINE { return hn::BitCast(IntTag(), x); };
      const Ints clamped = hn::Clamp(ints(quotient + whole), ints(middle - half()),
                                     ints(middle + floats(half_ - 1)));
      return hn::BitCast(FloatTag(), clamped) - middle;
    }
  }

  HWY_INLINE Words code(Floats quotient) const {
    return kKind == GridKind::E2M1 ? e2m1_code(quotient) : integer_code(nearest(quotient), half_);
  }

  HWY_INLINE Floats in_dtype(Floats values) const {
    return with_plain_float(search_.scale_dtype, [&]<Dtype T>(DtypeTag<T>) GRAFTFS_INLINE {
      return round_to<T>(values);
    });
  }

  // The nearest scale that can be stored. It is positive: Marlin reads those of NVFP4 without a
  // sign, and with activations of 8 bits those of integers too.
  HWY_INLINE Floats stored_scale(Floats scale) const {
    if constexpr (kKind != GridKind::E2M1) {
      const float least = search_.scale_dtype == Dtype::F16 ? 0x1p-24F : 0x1p-60F;
      return in_dtype(hn::Max(scale, floats(least)));
    } else if (search_.scale_dtype == Dtype::F8_E8M0) {
      return nearest_small_float<0>(hn::Max(scale, floats(0x1p-60F)), 0x1p-60F);
    } else {
      const Floats own =
          hn::Clamp(scale * floats(search_.global_scale), floats(0x1p-9F), floats(448));
      return nearest_small_float<3>(own, 0x1p-6F) * floats(global_inverse_);
    }
  }

  // These two move the grids of `count` groups, from 1 to kLanes.
  HWY_INLINE Grid read(size_t first, size_t count) const {
    if constexpr (kKind == GridKind::E2M1) {
      std::byte padded[kLanes] = {};
      std::copy_n(&scales_[first], count, padded);
      const Words codes = load_unsigned<uint8_t>(padded);
      return {search_.scale_dtype == Dtype::F8_E8M0 ? from_bits(hn::ShiftLeft<23>(codes))
                                                    : e4m3_value(codes) * floats(global_inverse_),
              floats(0)};
    } else {
      return with_plain_float(search_.scale_dtype, [&]<Dtype T>(DtypeTag<T>) GRAFTFS_INLINE {
        const size_t at = first * kWidth<T>;
        return Grid{load<T>(&scales_[at], count),
                    kKind == GridKind::Affine ? load<T>(&search_.biases[at], count) : floats(0)};
      });
    }
  }

  HWY_INLINE void write(const Grid& grid, size_t first, size_t count) const {
    if constexpr (kKind == GridKind::E2M1) {
      store_codes(search_.scale_dtype == Dtype::F8_E8M0
                      ? hn::ShiftRight<23>(bits_of(grid.scale))
                      : e4m3_code(grid.scale * floats(search_.global_scale)),
                  &scales_[first], count);
    } else {
      with_plain_float(search_.scale_dtype, [&]<Dtype T>(DtypeTag<T>) GRAFTFS_INLINE {
        const size_t at = first * kWidth<T>;
        store<T>(grid.scale, &scales_[at], count);
        if (kKind == GridKind::Affine) store<T>(grid.bias, &search_.biases[at], count);
      });
    }
  }

 private:
  // Evenly spaced factors of the least scale that clips nothing. For a grid with a bias, they are
  // the steps by which each end moves inwards, and every pair is tried.
  struct Ladder {
    unsigned rungs;
    float first, step;
  };

  static Ladder ladder_of(unsigned bits, Dtype scale_dtype) {
    if (kKind == GridKind::Affine) return {2, 0.1F, 0.7F};
    if (kKind == GridKind::Integer)
      return bits == 8 ? Ladder{kMostTrials, 0.97F, 0.01F} : Ladder{kMostTrials, 0.42F, 0.075F};
    return scale_dtype == Dtype::F8_E8M0 ? Ladder{3, 0.6F, 0.5F} : Ladder{5, 0.75F, 0.19F};
  }

  // Rounds a magnitude to `kMantissa` stored bits, with even steps below `least_normal`.
  template <int kMantissa>
  static HWY_INLINE Floats nearest_small_float(Floats magnitude, float least_normal) {
    const Words power =
        hn::Max(bits_of(magnitude) & words(kExponentBits), bits_of(floats(least_normal)));
    const Floats rounder = from_bits(power + words(uint32_t{23 - kMantissa} << 23));
    return magnitude + rounder - rounder;
  }

  ScaleSearch search_;
  Bytes scales_;
  float half_, global_inverse_, peak_limit_;
  Ladder ladder_;
};

}  // namespace graftfs::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
