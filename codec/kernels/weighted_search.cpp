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
#include "codec/kernels/groups-inl.h"
#include "codec/kernels/sub_blocks-inl.h"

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
    for (size_t first = 0; first < size; first += kSmallestGroup) {
      HWY_ALIGN float rows[kLanes * kSmallestGroup];
      for (size_t lane = 0; lane < kLanes; ++lane)
        std::copy_n(values + lane * size + first, kSmallestGroup, rows + lane * kSmallestGroup);
      Columns<kSmallestGroup> columns;
      columns.transpose_from(rows);
      for (size_t i = 0; i < kSmallestGroup; ++i) x_[first + i] = columns[i];
    }
    Floats low = floats(kInfinity), high = hn::Neg(low), total = floats(0), moment = floats(0);
    for (size_t i = 0; i < size; ++i) {
      low = hn::Min(low, x_[i]);
      high = hn::Max(high, x_[i]);
      w_[i] = hn::Max(importances[i], importances.least());
      total = total + w_[i];
      moment = moment + w_[i] * x_[i];
    }
    low_ = low, high_ = high, total_ = total;
    mean_ = kHasBias ? moment / total : floats(0);
    for (size_t i = 0; i < size; ++i) {
      x_[i] = kKind == GridKind::E2M1 ? magnitude_of(x_[i]) : x_[i] - mean_;
      wx_[i] = w_[i] * x_[i];
    }
  }

  // Replaces each grid for which it finds a better one, and returns which those are.
  HWY_INLINE auto improve(Grid& grid) const {
    Fit best{grid, floats(kInfinity)};
    for (unsigned trial = 0; trial < grids_.trials(); ++trial)
      best = better(best, fit(grids_.start(trial, low_, high_)));
    for (unsigned round = 0; round < Grids<kKind>::kRefits; ++round)
      best = better(best, fit(best.grid));
    // Whatever the other lanes computed, NaN included, is dropped here.
    const auto is_sound = hn::And(total_ > floats(0), grids_.can_search(low_, high_));
    const auto gains = hn::And(is_sound, error_of(best.grid) < error_of(grid));
    grid = pick(gains, best.grid, grid);
    return gains;
  }

 private:
  static constexpr bool kHasBias = kKind == GridKind::Affine;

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

  // Where the grid's middle code lies, from the group's mean.
  HWY_INLINE Floats middle_of(const Grid& grid) const {
    return kHasBias ? grid.bias - mean_ + grid.scale * grids_.half() : floats(0);
  }

  // Takes the codes that `start` gives, and fits a grid to them by least squares. The loss is that
  // of the grid as it is stored.
  HWY_INLINE Fit fit(const Grid& start) const {
    const Floats inverse = inverse_of(start.scale), middle = middle_of(start);
    Floats wq = floats(0), wqq = floats(0), wxq = floats(0);
#pragma GCC unroll 4
    for (size_t i = 0; i < size_; ++i) {
      const Floats q = grids_.nearest((kHasBias ? x_[i] - middle : x_[i]) * inverse);
      const Floats weighted = w_[i] * q;
      wq = wq + weighted;
      wqq = wqq + weighted * q;
      wxq = wxq + wx_[i] * q;
    }
    const Floats mean_code = kHasBias ? wq / total_ : floats(0);
    const Floats spread = kHasBias ? wqq - wq * mean_code : wqq;
    // Codes that are all alike tell nothing of the scale.
    Grid grid{grids_.stored_scale(
                  hn::IfThenElse(spread > wqq * floats(0x1p-16F), wxq / spread, start.scale)),
              floats(0)};
    Floats loss = grid.scale * (grid.scale * wqq - (wxq + wxq));
    if constexpr (kHasBias) {
      grid.bias = grids_.in_dtype(mean_ - grid.scale * (mean_code + grids_.half()));
      const Floats offset = middle_of(grid);
      loss = loss + offset * (offset * total_ + grid.scale * (wq + wq));
    }
    return {grid, loss};
  }

  // By the importances as they were given.
  HWY_INLINE Floats error_of(const Grid& grid) const {
    const Floats inverse = inverse_of(grid.scale), middle = middle_of(grid);
    Floats sum = floats(0);
    for (size_t i = 0; i < size_; ++i) {
      const Floats x = x_[i] - middle;
      const Floats miss = x - grid.scale * grids_.nearest(x * inverse);
      sum = sum + importances_[i] * miss * miss;
    }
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
