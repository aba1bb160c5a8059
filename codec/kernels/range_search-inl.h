// How ggml chooses a scale and an offset. It stretches a sub-block's range by fractions of a level,
// and fits each result by weighted least squares. The order of operations is ggml's throughout.

#if defined(GRAFTFS_KERNELS_RANGE_SEARCH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAFTFS_KERNELS_RANGE_SEARCH_INL_H
#undef GRAFTFS_KERNELS_RANGE_SEARCH_INL_H
#else
#define GRAFTFS_KERNELS_RANGE_SEARCH_INL_H
#endif

#include "codec/kernels/scale_search-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graftfs::HWY_NAMESPACE {

struct RangeSearch {
  size_t size;  // Of a sub-block.
  float top;    // The highest level.
  // These defaults are for every type that has importances.
  float first_stretch = -0.9F, stretch_step = 0.05F;
  int rounds = 37;
  bool squares_errors = true;
};

// Values are about scale * level + offset. The levels came from (value - origin) * inverse.
struct RangeFit {
  Floats scale, offset, inverse, origin;
};

// The same for each sub-block.
struct RangeFits {
  PerSubBlock scales, offsets, inverses, origins;
};

class RangeFitter {
 public:
  HWY_INLINE RangeFitter(const BlockTile& tile, size_t sub, const RangeSearch& search)
      : x_(tile.x.sub_block(sub, search.size)),
        weights_(tile.weights.sub_block(sub, search.size)),
        top_(search.top),
        best_{floats(0), floats(0), floats(0), floats(0)},
        proposed_(best_) {
    start(search.squares_errors);
  }

  // Proposes a fit that spreads the values over `range` levels. Meanwhile it judges the proposal of
  // `other`, since the sums of either alone would leave the CPU waiting.
  template <bool kSquaresErrors>
  HWY_INLINE void propose(float range, RangeFitter& other) {
    const Floats origin = best_.offset, inverse = floats(range) / (most_ - origin);
    const Floats other_scale = other.proposed_.scale, other_offset = other.proposed_.offset;
    const ColumnSpan x = x_, weights = weights_, other_x = other.x_, other_weights = other.weights_;
    const float top = top_;
    Floats sum_l = floats(0), sum_ll = floats(0), sum_lx = floats(0), error = floats(0);
    const auto add_levels = [&](const auto& level_of) GRAFTFS_INLINE {
      for (size_t i = 0; i < x.size; ++i) {
        const Floats level = level_of(inverse * (x[i] - origin)), weighted = weights[i] * level;
        sum_l += weighted;
        sum_ll += weighted * level;
        sum_lx += weighted * x[i];
        const Floats difference = other_scale * other.levels_[i] + other_offset - other_x[i];
        error += other_weights[i] * penalty(difference, kSquaresErrors);
        levels_.set(i, level);
      }
    };
    // The least and the largest value tell how much care the rounding needs.
    const auto off_centre = [&](Floats value) GRAFTFS_INLINE {
      return magnitude_of(inverse * (value - origin) - floats(top / 2));
    };
    const auto all_within = [&](float reach) GRAFTFS_INLINE {
      return hn::AllTrue(FloatTag(), hn::And(off_centre(least_) < floats(reach), off_centre(most_) < floats(reach)));
    };
    if (all_within(top / 2 + 0.5F))
      add_levels([](Floats value) GRAFTFS_INLINE { return nearest_whole(value); });
    else if (all_within(0x1p21F))
      add_levels([top](Floats value) GRAFTFS_INLINE { return nearest_whole(clamped(value, 0, top)); });
    else
      add_levels([top](Floats value) GRAFTFS_INLINE { return nearest_level(value, 0, top); });
    determinant_ = sum_w_ * sum_ll - sum_l * sum_l;
    const Floats offset = (sum_ll * sum_x_ - sum_l * sum_lx) / determinant_;
    // ggml allows no positive offsets.
    const auto is_positive = offset > floats(0);
    const Floats scale = hn::IfThenElse(is_positive, sum_lx, sum_w_ * sum_lx - sum_x_ * sum_l) /
                         hn::IfThenElse(is_positive, sum_ll, determinant_);
    proposed_ = {scale, hn::IfThenZeroElse(is_positive, offset), inverse, origin};
    other.judge(error);
  }

  HWY_INLINE void copy_best(size_t sub, RangeFits& fits) const {
    fits.scales.set(sub, best_.scale);
    fits.offsets.set(sub, best_.offset);
    fits.inverses.set(sub, best_.inverse);
    fits.origins.set(sub, best_.origin);
  }

 private:
  static HWY_INLINE Floats penalty(Floats difference, bool squares) {
    return squares ? difference * difference : magnitude_of(difference);
  }

  HWY_NOINLINE void start(bool squares_errors) {
    const ValueRange range = signed_range_of(x_);
    const Floats least = hn::IfThenZeroElse(range.least > floats(0), range.least);
    const auto is_flat = range.most == least;
    const Floats inverse = hn::IfThenZeroElse(is_flat, floats(top_) / (range.most - least));
    const Floats scale = hn::IfThenZeroElse(is_flat, floats(1) / inverse);
    // ggml starts with the first term, and only -0 added to a number keeps the sign of a zero.
    Floats sum_w = floats(0), sum_x = floats(-0.0F), error = floats(0);
    for (size_t i = 0; i < x_.size; ++i) {
      const Floats level = nearest_level(inverse * (x_[i] - least), 0, top_);
      sum_w += weights_[i];
      sum_x += weights_[i] * x_[i];
      error += weights_[i] * penalty(scale * level + least - x_[i], squares_errors);
      levels_.set(i, level);
    }
    least_ = least;
    most_ = range.most;
    sum_w_ = sum_w;
    sum_x_ = sum_x;
    // Nothing beats an error of zero, and nothing is proposed yet.
    least_error_ = hn::IfThenZeroElse(is_flat, error);
    determinant_ = floats(0);
    best_ = {scale, least, inverse, least};
  }

  HWY_INLINE void judge(Floats error) {
    const auto wins = hn::And(determinant_ > floats(0), error < least_error_);
    least_error_ = hn::IfThenElse(wins, error, least_error_);
    best_ = {hn::IfThenElse(wins, proposed_.scale, best_.scale),
             hn::IfThenElse(wins, proposed_.offset, best_.offset),
             hn::IfThenElse(wins, proposed_.inverse, best_.inverse),
             hn::IfThenElse(wins, proposed_.origin, best_.origin)};
  }

  ColumnSpan x_, weights_;
  float top_;
  Columns<32> levels_;
  Floats least_, most_, sum_w_, sum_x_, least_error_, determinant_;
  RangeFit best_, proposed_;
};

// Four sub-blocks take turns, so that each one's divisions end before their results are needed.
inline HWY_NOINLINE void fit_ranges(const BlockTile& tile, const RangeSearch& search,
                                    RangeFits& fits) {
  for (size_t first = 0; first < kLaneValues / search.size; first += 4) {
    RangeFitter fitters[] = {{tile, first, search},
                             {tile, first + 1, search},
                             {tile, first + 2, search},
                             {tile, first + 3, search}};
    // The last two turns are only for judging.
    for (int turn = 0; turn < 4 * search.rounds + 2; ++turn) {
      const int round = turn / 4;
      const float range =
          search.first_stretch + search.stretch_step * static_cast<float>(round) + search.top;
      RangeFitter &fitter = fitters[turn % 4], &other = fitters[(turn + 2) % 4];
      if (search.squares_errors)
        fitter.propose<true>(range, other);
      else
        fitter.propose<false>(range, other);
    }
    for (size_t i = 0; i < 4; ++i) fitters[i].copy_best(first + i, fits);
  }
}

}  // namespace graftfs::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
