#pragma once

// The search for one group's scale and bias, written out one element at a time.

#include <optional>

#include "codec/scheme.h"
#include "tests/codec/numbers.h"

namespace graftfs::numbers {

class SearchModel {
 public:
  struct Grid {
    float scale, bias;
  };

  SearchModel(const Scheme::Facts& facts, Dtype dtype, float global, const Values& group,
              std::span<const float> importances)
      : is_fp4_(facts.name.ends_with("fp4")),
        is_mx_(facts.name.ends_with("mxfp4")),
        is_affine_(facts.name.starts_with("mlx-q")),
        dtype_(dtype),
        global_(global),
        half_(static_cast<float>(1 << (facts.bits - 1))),
        low_(std::ranges::min(group)),
        high_(std::ranges::max(group)) {
    const float largest = std::ranges::max(importances);
    if (largest == 0) return;
    float sum = 0, moment = 0;
    for (const float importance : importances) sum += given_.emplace_back(importance / largest);
    for (size_t i = 0; i < group.size(); ++i) {
      total_ += w_.emplace_back(std::max(given_[i], sum / static_cast<float>(group.size()) / 32));
      moment += w_[i] * group[i];
    }
    if (is_affine_) mean_ = moment / total_;
    for (const float value : group) x_.push_back(is_fp4_ ? std::abs(value) : value);
  }

  std::optional<Grid> improved(Grid plain) const {
    const float peak = std::max(high_, -low_);
    if (x_.empty() || peak <= 0x1p-40F || peak >= (dtype_ == Dtype::F16 ? 0x1p13F : 0x1p40F))
      return std::nullopt;
    Grid best = plain;
    float least = kInfinity;
    const auto consider = [&](Grid start) {
      if (const auto [grid, loss] = fitted(start); loss < least) best = grid, least = loss;
    };
    for (const Grid start : starts()) consider(start);
    for (int refits = is_affine_ ? 2 : is_fp4_ ? 0 : 1; refits > 0; --refits) consider(best);
    return error(best) < error(plain) ? std::optional(best) : std::nullopt;
  }

  uint64_t code(float value, Grid grid) const {
    if (!is_fp4_) return static_cast<uint64_t>(multiple(value, grid) + half_);
    return code_of(kE2m1, multiple(std::abs(value), grid)) + (value * (1 / grid.scale) < 0 ? 8 : 0);
  }

 private:
  static Values ladder(size_t rungs, float first, float step) {
    Values factors(rungs);
    for (size_t i = 0; i < rungs; ++i) factors[i] = first + step * static_cast<float>(i);
    return factors;
  }

  std::vector<Grid> starts() const {
    std::vector<Grid> grids;
    if (is_affine_) {
      const float per_code = 1 / (2 * half_ - 1), step = (high_ - low_) * per_code;
      for (const float up : ladder(2, 0.1F, 0.7F)) {
        const float from = low_ + step * up;
        for (const float down : ladder(2, 0.1F, 0.7F))
          grids.push_back({storable((high_ - step * down - from) * per_code), from});
      }
      return grids;
    }
    const float unclipped = is_fp4_ ? std::max(high_, -low_) * (1.0F / 6)
                                    : std::max(high_ * (1 / (half_ - 1)), -low_ / half_);
    for (const float factor : is_mx_       ? ladder(3, 0.6F, 0.5F)
                              : is_fp4_    ? ladder(5, 0.75F, 0.19F)
                              : half_ == 8 ? ladder(9, 0.42F, 0.075F)
                                           : ladder(9, 0.97F, 0.01F))
      grids.push_back({storable(unclipped * factor), 0});
    return grids;
  }

  float storable(float scale) const {
    if (is_fp4_ && !is_mx_) {
      const uint64_t byte = code_of(kE4m3, std::max(scale * global_, 0x1p-9F));
      return static_cast<float>(value_of(kE4m3, byte)) * (1 / global_);
    }
    scale = std::max(scale, !is_mx_ && dtype_ == Dtype::F16 ? 0x1p-24F : 0x1p-60F);
    if (!is_mx_) return rounded(dtype_, scale);
    const float power = std::ldexp(1.0F, std::ilogb(scale));
    return scale < 1.5F * power ? power : 2 * power;
  }

  // Integers are counted from the middle code.
  float multiple(float x, Grid grid) const {
    const float quotient = (x - grid.bias) * (grid.scale == 0 ? 0 : 1 / grid.scale);
    if (is_fp4_) return static_cast<float>(value_of(kE2m1, code_of(kE2m1, quotient)));
    return std::clamp(std::rint(quotient) - middle(), -half_, half_ - 1);
  }

  // The quotient that has the middle code.
  float middle() const { return is_affine_ ? half_ : 0; }

  std::pair<Grid, float> fitted(Grid start) const {
    float wq = 0, wqq = 0, wxq = 0;
    for (size_t i = 0; i < x_.size(); ++i) {
      const float q = multiple(x_[i], start);
      wq += w_[i] * q;
      wqq += w_[i] * q * q;
      wxq += w_[i] * (x_[i] - mean_) * q;
    }
    const float mean_code = is_affine_ ? wq / total_ : 0, spread = wqq - wq * mean_code;
    Grid grid{storable(spread > wqq / 65536 ? wxq / spread : start.scale), 0};
    if (is_affine_) grid.bias = rounded(dtype_, mean_ - grid.scale * (mean_code + half_));
    const float offset = grid.bias - mean_ + grid.scale * middle();
    return {grid, grid.scale * (grid.scale * wqq - 2 * wxq) +
                      offset * (offset * total_ + grid.scale * (2 * wq))};
  }

  float error(Grid grid) const {
    float sum = 0;
    for (size_t i = 0; i < x_.size(); ++i) {
      const float miss = x_[i] - grid.bias - grid.scale * (multiple(x_[i], grid) + middle());
      sum += given_[i] * miss * miss;
    }
    return sum;
  }

  bool is_fp4_, is_mx_, is_affine_;
  Dtype dtype_;
  float global_, half_, low_, high_, total_ = 0, mean_ = 0;
  Values given_, w_, x_;  // Empty if no column has any importance.
};

}  // namespace graftfs::numbers
