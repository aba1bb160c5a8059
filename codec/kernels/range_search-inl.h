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
  HWY_NOINLINE RangeFitter(const BlockTile& tile, size_t sub, const RangeSearch& search)
      : x_(tile.x.sub_block(sub, search.size)),
        weights_(tile.weights.sub_block(sub, search.size)),
        top_(search.top),
        best_{floats(0), floats(0), floats(0), floats(0)},
        proposed_(best_) {
    start(search.squares_errors);
  }

  // A round has four steps. This one spreads the values over `range` levels.
  HWY_INLINE void aim(float range) {
    const Floats origin = best_.offset, inverse = floats(range) / (most_ - origin);
    proposed_.origin = origin;
    proposed_.inverse = inverse;
    // The least and the largest value tell how much care the rounding needs.
    const Floats low = magnitude_of(inverse * (least_ - origin) - floats(top_ / 2));
    const Floats high = magnitude_of(inverse * (most_ - origin) - floats(top_ / 2));
    const auto all_within = [&](float reach) GRAFTFS_INLINE {
      return hn::AllTrue(FloatTag(), hn::And(low < floats(reach), high < floats(reach)));
    };
    is_in_bounds_ = all_within(top_ / 2 + 0.5F);
    is_roundable_ = all_within(0x1p21F);
  }

  // Chooses the levels, and sums them. Meanwhile it sums the errors of the proposal of `other`,
  // since the sums of either alone would leave the CPU waiting.
  template <bool kSquaresErrors>
  HWY_NOINLINE void sum_beside(RangeFitter& other) {
    const Floats origin = proposed_.origin, inverse = proposed_.inverse;
    const Floats other_scale = other.proposed_.scale, other_offset = other.proposed_.offset;
    const ColumnSpan x = x_, weights = weights_, other_x = other.x_, other_weights = other.weights_;
    const float top = top_;
    Floats sum_l = floats(0), sum_ll = floats(0), sum_lx = floats(0), error = floats(0);
    const auto sum = [&](const auto& level_of) GRAFTFS_INLINE {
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
    if (is_in_bounds_)
      sum([](Floats value) GRAFTFS_INLINE { return nearest_whole(value); });
    else if (is_roundable_)
      sum([top](Floats value) GRAFTFS_INLINE { return nearest_whole(clamped(value, 0, top)); });
    else
      sum([top](Floats value) GRAFTFS_INLINE { return nearest_level(value, 0, top); });
    sum_l_ = sum_l;
    sum_ll_ = sum_ll;
    sum_lx_ = sum_lx;
    other.error_ = error;
  }

  HWY_INLINE void propose() {
    determinant_ = sum_w_ * sum_ll_ - sum_l_ * sum_l_;
    const Floats offset = (sum_ll_ * sum_x_ - sum_l_ * sum_lx_) / determinant_;
    // ggml allows no positive offsets.
    const auto is_positive = offset > floats(0);
    proposed_.offset = hn::IfThenZeroElse(is_positive, offset);
    proposed_.scale = hn::IfThenElse(is_positive, sum_lx_ / sum_ll_,
                                     (sum_w_ * sum_lx_ - sum_x_ * sum_l_) / determinant_);
  }

  HWY_INLINE void judge() {
    const auto wins = hn::And(determinant_ > floats(0), error_ < least_error_);
    least_error_ = hn::IfThenElse(wins, error_, least_error_);
    best_ = {hn::IfThenElse(wins, proposed_.scale, best_.scale),
             hn::IfThenElse(wins, proposed_.offset, best_.offset),
             hn::IfThenElse(wins, proposed_.inverse, best_.inverse),
             hn::IfThenElse(wins, proposed_.origin, best_.origin)};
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

  HWY_INLINE void start(bool squares_errors) {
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

  ColumnSpan x_, weights_;
  float top_;
  Columns<32> levels_;
  Floats least_, most_, sum_w_, sum_x_, least_error_;
  // These belong to the proposal.
  Floats sum_l_, sum_ll_, sum_lx_, determinant_, error_;
  bool is_in_bounds_ = false, is_roundable_ = false;
  RangeFit best_, proposed_;
};

// Two teams of four sub-blocks take turns, so that their divisions overlap.
inline HWY_NOINLINE void fit_ranges(const BlockTile& tile, const RangeSearch& search,
                                    RangeFits& fits) {
  for (size_t first = 0; first < kLaneValues / search.size; first += 8) {
    RangeFitter fitters[] = {{tile, first, search},     {tile, first + 1, search},
                             {tile, first + 2, search}, {tile, first + 3, search},
                             {tile, first + 4, search}, {tile, first + 5, search},
                             {tile, first + 6, search}, {tile, first + 7, search}};
    // The last turn is only for judging.
    for (int turn = 0; turn <= 2 * search.rounds; ++turn) {
      const int round = turn / 2;
      const float range =
          search.first_stretch + search.stretch_step * static_cast<float>(round) + search.top;
      RangeFitter *team = fitters + turn % 2 * 4, *others = fitters + (turn + 1) % 2 * 4;
      for (size_t i = 0; i < 4; ++i) team[i].aim(range);
      for (size_t i = 0; i < 4; ++i) {
        if (search.squares_errors)
          team[i].sum_beside<true>(others[i]);
        else
          team[i].sum_beside<false>(others[i]);
      }
      for (size_t i = 0; i < 4; ++i) others[i].judge();
      for (size_t i = 0; i < 4; ++i) team[i].propose();
    }
    for (size_t i = 0; i < 8; ++i) fitters[i].copy_best(first + i, fits);
  }
}

}  // namespace graftfs::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
