// Searches each group's scale and bias by the error that the columns' importances weigh. Each lane
// has a group, and sums it in order, so the bytes do not depend on the width of a vector.

#include <algorithm>
#include <limits>
#include <vector>

#include "codec/arithmetic.h"
#include "codec/quantize.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/kernels/weighted_search.cpp"
#include <hwy/foreach_target.h>

#include "codec/kernels/grids-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graftfs::HWY_NAMESPACE {
namespace {

constexpr size_t kLargestGroup = 128;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

// The importances of a row, each over the largest in its group, so that their size is no matter.
class GroupImportances {
 public:
  GroupImportances(std::span<const float> row, size_t group_size)
      : groups_(row.size() / group_size),
        stride_(groups_ + kLanes),
        table_((group_size + 1) * stride_) {
    for (size_t group = 0; group < stride_; ++group) {
      const auto own = row.subspan(group % groups_ * group_size, group_size);
      const float largest = std::ranges::max(own);
      if (largest == 0) continue;
      float sum = 0;
      for (size_t i = 0; i < group_size; ++i)
        sum += table_[(i + 1) * stride_ + group] = own[i] / largest;
      table_[group] = sum / static_cast<float>(group_size) * kLeastShare;
    }
  }

  // For the kLanes groups from one on, which may run into the next rows.
  struct Lanes {
    HWY_INLINE Floats least() const { return hn::LoadU(FloatTag(), first); }
    HWY_INLINE Floats operator[](size_t i) const {
      return hn::LoadU(FloatTag(), first + (i + 1) * stride);
    }

    const float* first;
    size_t stride;
  };

  Lanes from(size_t group) const { return {&table_[group % groups_], stride_}; }

 private:
  // Other texts use the columns that the calibration barely did, so in the search none counts for
  // less than this share of its group's mean. That also keeps the fits well conditioned.
  static constexpr float kLeastShare = 1.0F / 32;

  size_t groups_, stride_;
  std::vector<float> table_;
};

// Finds the grids of kLanes groups.
template <GridKind kKind>
class GridSearch {
 public:
  HWY_INLINE GridSearch(const Grids<kKind>& grids, const float* values, size_t size,
                        GroupImportances::Lanes importances)
      : grids_(grids), size_(size), importances_(importances) {
    // As integers, which more ports can store. That beats shuffling vectors.
    HWY_ALIGN uint32_t columns[kLargestGroup * kLanes];
    for (size_t i = 0; i < size; ++i) {
#pragma GCC unroll 16
      for (size_t lane = 0; lane < kLanes; ++lane)
        columns[i * kLanes + lane] = std::bit_cast<uint32_t>(values[lane * size + i]);
    }
    Floats low = floats(kInfinity), high = hn::Neg(low), total = floats(0), moment = floats(0);
    for (size_t i = 0; i < size; ++i) {
      x_[i] = from_bits(hn::Load(WordTag(), columns + i * kLanes));
      low = hn::Min(low, x_[i]);
      high = hn::Max(high, x_[i]);
      w_[i] = hn::Max(importances[i], importances.least());
      total = total + w_[i];
      moment = moment + w_[i] * x_[i];
    }
    low_ = low, high_ = high, total_ = total;
    mean_ = kHasBias ? moment / total : floats(0);
    for (size_t i = 0; i < size; ++i) {
      if constexpr (kKind == GridKind::E2M1) x_[i] = magnitude_of(x_[i]);
      wx_[i] = w_[i] * (x_[i] - mean_);
    }
  }

  // Replaces each grid for which it finds a better one, and returns which those are.
  HWY_INLINE auto improve(Grid& grid) const {
    Fit best{grid, floats(kInfinity)};
    // In stages, since each trial alone would wait for its divisions.
    const unsigned trials = grids_.trials();
    // GCC cannot compile these types' implicit constructors for NEON.
    Trial started[kMostTrials] = {};
    Sums sums[kMostTrials] = {};
    for (unsigned i = 0; i < trials; ++i) started[i] = trial_of(grids_.start(i, low_, high_));
    for (unsigned i = 0; i < trials; ++i) sums[i] = sums_of(started[i]);
    for (unsigned i = 0; i < trials; ++i) best = better(best, fit(sums[i], started[i].scale));
    for (unsigned round = 0; round < Grids<kKind>::kRefits; ++round)
      best = better(best, fit(sums_of(trial_of(best.grid)), best.grid.scale));
    // Whatever the other lanes computed, NaN included, is dropped here.
    const auto is_sound = hn::And(total_ > floats(0), grids_.can_search(low_, high_));
    const auto gains = hn::And(is_sound, error_of(best.grid) < error_of(grid));
    grid = pick(gains, best.grid, grid);
    return gains;
  }

 private:
  static constexpr bool kHasBias = kKind == GridKind::Affine;

  // A grid, in the form that finds codes.
  struct Trial {
    Floats scale, inverse, bias;
  };

  // Over a group, with importances w, values x less their mean, and multiples q of the scale.
  struct Sums {
    Floats wq, wqq, wxq;
  };

  struct Fit {
    Grid grid;
    Floats loss;  // The weighted squared error, less a term that all grids share.
  };

  static HWY_INLINE Grid pick(hn::Mask<FloatTag> is_first, const Grid& a, const Grid& b) {
    return {hn::IfThenElse(is_first, a.scale, b.scale), hn::IfThenElse(is_first, a.bias, b.bias)};
  }

  static HWY_INLINE Fit better(const Fit& known, const Fit& other) {
    const auto gains = other.loss < known.loss;
    return {pick(gains, other.grid, known.grid), hn::IfThenElse(gains, other.loss, known.loss)};
  }

  HWY_INLINE void for_each_place(const auto& visit) const {
    for (size_t first = 0; first < size_; first += 4) {
#pragma GCC unroll 4
      for (size_t i = 0; i < 4; ++i) visit(first + i);
    }
  }

  static HWY_INLINE Trial trial_of(const Grid& grid) {
    return {grid.scale, inverse_of(grid.scale), grid.bias};
  }

  HWY_INLINE Sums sums_of(const Trial& trial) const {
    Floats wq = floats(0), wqq = floats(0), wxq = floats(0);
    for_each_place([&](size_t i) GRAFTFS_INLINE {
      const Floats q = grids_.nearest((kHasBias ? x_[i] - trial.bias : x_[i]) * trial.inverse);
      const Floats weighted = w_[i] * q;
      if constexpr (kHasBias) wq = wq + weighted;
      wqq = wqq + weighted * q;
      wxq = wxq + wx_[i] * q;
    });
    return {wq, wqq, wxq};
  }

  // Fits a grid to a trial's codes by least squares. The loss is that of the grid as it is stored.
  HWY_INLINE Fit fit(const Sums& sums, Floats trial_scale) const {
    const auto [wq, wqq, wxq] = sums;
    const Floats mean_code = kHasBias ? wq / total_ : floats(0);
    const Floats spread = kHasBias ? wqq - wq * mean_code : wqq;
    // Codes that are all alike tell nothing of the scale.
    Grid grid{grids_.stored_scale(
                  hn::IfThenElse(spread > wqq * floats(0x1p-16F), wxq / spread, trial_scale)),
              floats(0)};
    Floats loss = grid.scale * (grid.scale * wqq - (wxq + wxq));
    if constexpr (kHasBias) {
      grid.bias = grids_.in_dtype(mean_ - grid.scale * (mean_code + grids_.half()));
      const Floats offset = grid.bias - mean_ + grid.scale * grids_.half();
      loss = loss + offset * (offset * total_ + grid.scale * (wq + wq));
    }
    return {grid, loss};
  }

  // By the importances as they were given.
  HWY_INLINE Floats error_of(const Grid& grid) const {
    const Trial trial = trial_of(grid);
    Floats sum = floats(0);
    for_each_place([&](size_t i) GRAFTFS_INLINE {
      const Floats x = kHasBias ? x_[i] - trial.bias : x_[i];
      const Floats q = grids_.nearest(x * trial.inverse);
      const Floats miss = x - trial.scale * (kHasBias ? q + grids_.half() : q);
      sum = sum + importances_[i] * miss * miss;
    });
    return sum;
  }

  const Grids<kKind>& grids_;
  size_t size_;
  GroupImportances::Lanes importances_;
  Floats low_, high_, total_, mean_;
  Floats x_[kLargestGroup], w_[kLargestGroup], wx_[kLargestGroup];
};

template <GridKind kKind>
HWY_NOINLINE void search_groups(const GroupRun& run, const ScaleSearch& search) {
  const Grids<kKind> grids(run, search);
  const GroupImportances importances(search.importances, run.group_size);
  const size_t size = run.group_size, group_bytes = size * dtype_width(run.dtype);
  const size_t total = run.values.size() / group_bytes, packed_bytes = size * run.bits / 8;
  HWY_ALIGN float values[kTileCodes] = {};
  CodeTile tile;
  for (size_t first = 0; first < total; first += kTileCodes / size) {
    const size_t groups = std::min(kTileCodes / size, total - first);
    const Bytes packed = run.codes.subspan(first * packed_bytes, groups * packed_bytes);
    widen(run.dtype, run.values.subspan(first * group_bytes, groups * group_bytes),
          {values, groups * size});
    unpack_codes(packed, run.bits, tile);
    for (size_t group = 0; group < groups; group += kLanes) {
      const size_t count = std::min(kLanes, groups - group);
      Grid grid = grids.read(first + group, count);
      const auto gains =
          GridSearch<kKind>(grids, values + group * size, size, importances.from(first + group))
              .improve(grid);
      grids.write(grid, first + group, count);

      HWY_ALIGN float inverses[kLanes], biases[kLanes];
      store_aligned(hn::IfThenElseZero(gains, inverse_of(grid.scale)), inverses);
      store_aligned(grid.bias, biases);
      for (size_t lane = 0; lane < count; ++lane) {
        if (inverses[lane] == 0) continue;
        const Floats inverse = floats(inverses[lane]), bias = floats(biases[lane]);
        for (size_t i = (group + lane) * size; i < (group + lane + 1) * size; i += kLanes)
          store_unsigned<uint8_t>(grids.code((load_aligned(values + i) - bias) * inverse),
                                  tile.bytes + i);
      }
    }
    pack_codes(tile, run.bits, packed);
  }
}

void search_kernel(const GroupRun& run, const ScaleSearch& search) {
  if (!is_plain_float(search.scale_dtype)) return search_groups<GridKind::E2M1>(run, search);
  if (search.biases.empty()) return search_groups<GridKind::Integer>(run, search);
  search_groups<GridKind::Affine>(run, search);
}

}  // namespace
}  // namespace graftfs::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graftfs {

HWY_EXPORT(search_kernel);

void search_scales(const GroupRun& run, const ScaleSearch& search) {
  HWY_DYNAMIC_DISPATCH(search_kernel)(run, search);
}

}  // namespace graftfs
#endif
