#include "codec/encode.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "codec/arithmetic.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/kernels/encode.cpp"
#include <hwy/foreach_target.h>

#include "codec/kernels/codes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graftfs::HWY_NAMESPACE {
namespace {

HWY_INLINE Floats load_floats(const float* from, size_t lanes) {
  return load<Dtype::F32>(reinterpret_cast<const std::byte*>(from), lanes);
}

class BandEncoder {
 public:
  BandEncoder(const Encoding& encoding, const EncodeBand& band)
      : encoding_(encoding),
        band_(band),
        values_(band.values),
        half_(static_cast<float>(1U << (band.value_bits - 1))),
        groups_(band.scales.size() / dtype_width(encoding.scale_dtype)),
        low_(groups_),
        high_(groups_),
        scales_(groups_),
        zero_points_(groups_) {}

  Encoded run() {
    if (!all_finite(Dtype::F32, std::as_bytes(values_))) return Encoded::NotFinite;
    find_extremes();
    if (!band_.has_scales)
      if (const Encoded result = fit_scales(); result != Encoded::Done) return result;
    widen(encoding_.scale_dtype, band_.scales, scales_);
    fit_zero_points();
    if (!band_.old_scales.empty()) keep_near_grids();
    spread(scales_, zero_points_);
    std::ranges::transform(std::span(zero_points_).first(band_.zero_points.size()),
                           band_.zero_points.begin(),
                           [](float zero) { return static_cast<int8_t>(zero); });
    write_codes();
    return Encoded::Done;
  }

 private:
  void find_extremes() {
    for (size_t row = 0; row < values_.size(); row += band_.columns) {
      const float* values = &values_[row];
      for (size_t column = 0; column < band_.group_of.size(); ++column)
        take_extremes(band_.group_of[column], values[column], values[column]);
      if (!band_.group_of.empty()) continue;
      for (size_t group = 0; group < groups_; ++group) {
        const size_t first = group * encoding_.group_size;
        Floats low = floats(0), high = floats(0);
        for_each_vector(std::min(encoding_.group_size, band_.columns - first),
                        [&](size_t i, size_t lanes) GRAFTFS_INLINE {
                          const Floats some = load_floats(values + first + i, lanes);
                          low = hn::Min(low, some);
                          high = hn::Max(high, some);
                        });
        take_extremes(group, hn::GetLane(hn::MinOfLanes(FloatTag(), low)),
                      hn::GetLane(hn::MaxOfLanes(FloatTag(), high)));
      }
    }
  }

  void take_extremes(size_t group, float low, float high) {
    low_[group] = std::min(low_[group], low);
    high_[group] = std::max(high_[group], high);
  }

  float with_global_scale(float scale, GlobalScale multiplies) const {
    if (encoding_.global == GlobalScale::None) return scale;
    return encoding_.global == multiplies ? scale * band_.global_scale : scale / band_.global_scale;
  }

  Encoded fit_scales() {
    // Magnitudes up to this factor of the largest code round to it, so clipping them costs no more.
    const float slack = encoding_.kind == CodeKind::E2M1 ? 7.0F / 6 : 464.0F / 448;
    const float range = code_range(encoding_.kind, band_.value_bits);
    for (size_t group = 0; group < groups_; ++group) {
      float &low = low_[group], high = high_[group];
      // Readers of GPTQ disagree about the lowest zero point, so a step stays below zero.
      if (!band_.zero_points.empty()) low = std::min(low, -high / (2 * range - 1));
      const float peak = band_.zero_points.empty() ? std::max(high, -low) : (high - low) / 2;
      scales_[group] = with_global_scale(peak / range, GlobalScale::Divides);
    }
    if (is_plain_float(encoding_.scale_dtype))
      return narrow(scales_, encoding_.scale_dtype, band_.scales) ? Encoded::Done
                                                                  : Encoded::NotFinite;
    const bool is_power = encoding_.scale_dtype == Dtype::F8_E8M0;
    if (!is_power &&
        !(largest_magnitude(Dtype::F32, std::as_bytes(std::span(scales_))) <= 448 * slack))
      return Encoded::OverGlobalScale;
    for_each_vector(groups_, [&](size_t i, size_t lanes) GRAFTFS_INLINE {
      const Floats scale = load_floats(&scales_[i], lanes);
      const Words next_power = hn::ShiftRight<23>(bits_of(scale / floats(slack)) + words(0x7FFFFF));
      store_codes(is_power ? next_power : e4m3_code(scale), &band_.scales[i], lanes);
    });
    return Encoded::Done;
  }

  float divisor_of(float scale) const {
    // Under a scale of zero every value is nearest to zero.
    return scale != 0 ? with_global_scale(scale, GlobalScale::Multiplies) : INFINITY;
  }

  void fit_zero_points() {
    for (size_t group = 0; group < band_.zero_points.size(); ++group)
      zero_points_[group] = std::clamp(
          std::nearbyint(-half_ - low_[group] / divisor_of(scales_[group])), 1 - half_, half_ - 1);
  }

  // Calls `visit` with the group, the first column and the length of each run of a group's columns.
  void for_each_run(const auto& visit) const {
    for (size_t first = 0, group = 0, count = 0; first < band_.columns; first += count, ++group) {
      count = band_.group_of.empty() ? std::min(encoding_.group_size, band_.columns - first) : 1;
      visit(band_.group_of.empty() ? group : band_.group_of[first], first, count);
    }
  }

  // Gives each column the divisor and the zero point of its group.
  void spread(const std::vector<float>& scales, const std::vector<float>& zero_points) {
    divisors_.resize(band_.columns);
    zeros_.resize(band_.columns);
    for_each_run([&](size_t group, size_t first, size_t count) {
      std::fill_n(&divisors_[first], count, divisor_of(scales[group]));
      std::fill_n(&zeros_[first], count, zero_points[group]);
    });
  }

  // Returns a number in [0, 1) that depends only on the place. This is SplitMix64's mixer.
  static float draw_at(uint64_t place) {
    uint64_t bits = (place + 1) * 0x9E3779B97F4A7C15;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return static_cast<float>(static_cast<int32_t>(bits >> 40)) * 0x1p-24F;
  }

  // Gives the groups that have barely moved their old grids, and moves their values onto those.
  void keep_near_grids() {
    std::vector<float> scales(groups_), zeros(groups_), distances(groups_), counts(groups_);
    widen(encoding_.scale_dtype, band_.old_scales, scales);
    if (!band_.zero_points.empty()) widen(encoding_.scale_dtype, band_.old_zero_points, zeros);
    spread(scales, zeros);
    moved_.resize(values_.size() + hn::Lanes(FloatTag()));
    std::vector<float> draws(band_.columns + hn::Lanes(FloatTag())), squares(draws.size());
    for (size_t row = 0; row < values_.size(); row += band_.columns) {
      for (size_t i = 0; i < band_.columns; ++i)
        draws[i] = draw_at(band_.first_row * band_.columns + row + i);
      for_each_vector(band_.columns, [&](size_t i, size_t lanes) GRAFTFS_INLINE {
        const Floats step = load_floats(&divisors_[i], lanes),
                     zero = load_floats(&zeros_[i], lanes);
        const Floats place = load_floats(&values_[row + i], lanes) / step + zero;
        const Floats inside = hn::Clamp(place, floats(-half_), floats(half_ - 1));
        const Floats below = hn::Floor(inside), off = place - hn::Round(inside);
        const Floats code =
            below + hn::IfThenElseZero(load_floats(&draws[i], lanes) < inside - below, floats(1));
        hn::StoreU(off * off, FloatTag(), &squares[i]);
        hn::StoreU((code - zero) * step, FloatTag(), &moved_[row + i]);
      });
      // The sums have one order, whatever the width of the vectors.
      for_each_run([&](size_t group, size_t first, size_t count) {
        distances[group] =
            std::accumulate(&squares[first], &squares[first + count], distances[group]);
        counts[group] += static_cast<float>(count);
      });
    }
    // In squared steps, values that have nothing to do with a grid are 1/12 from it on average.
    // The lowest zero point is left out, as in fit_scales.
    const auto is_kept = [&](size_t group) {
      return scales[group] != 0 && std::isfinite(scales[group]) &&
             distances[group] < counts[group] / 24 && std::abs(zeros[group]) < half_;
    };
    const size_t width = dtype_width(encoding_.scale_dtype);
    for (size_t group = 0; group < groups_; ++group) {
      if (!is_kept(group)) continue;
      scales_[group] = scales[group];
      zero_points_[group] = zeros[group];
      std::copy_n(&band_.old_scales[group * width], width, &band_.scales[group * width]);
    }
    for (size_t row = 0; row < values_.size(); row += band_.columns)
      for_each_run([&](size_t group, size_t first, size_t count) {
        if (!is_kept(group)) std::copy_n(&values_[row + first], count, &moved_[row + first]);
      });
    values_ = std::span(moved_).first(values_.size());
  }

  void write_codes() {
    const CodeKind kind = encoding_.kind;
    const float offset = kind == CodeKind::Offset ? half_ : 0;
    CodeTile tile;
    for (size_t done = 0, count = 0; done < values_.size(); done += count) {
      const size_t column = done % band_.columns;
      count = std::min(kTileCodes, band_.columns - column);
      for_each_vector(count, [&](size_t i, size_t lanes) GRAFTFS_INLINE {
        const Floats quotient =
            load_floats(&values_[done + i], lanes) / load_floats(&divisors_[column + i], lanes);
        const Floats shifted = quotient + load_floats(&zeros_[column + i], lanes);
        store_codes(
            kind == CodeKind::E4M3 ? e4m3_code(quotient)
            : kind == CodeKind::E2M1
                ? e2m1_code(quotient)
                : integer_code(hn::Clamp(shifted, floats(-half_), floats(half_ - 1)), offset),
            tile.bytes + i, lanes);
      });
      pack_codes(tile, encoding_.bits,
                 band_.codes.subspan(done * encoding_.bits / 8, count * encoding_.bits / 8));
    }
  }

  const Encoding& encoding_;
  const EncodeBand& band_;
  std::span<const float> values_;  // Those of the band, or `moved_`.
  std::vector<float> moved_;
  float half_;
  size_t groups_;
  std::vector<float> low_, high_, scales_, zero_points_;  // For each group.
  std::vector<float> divisors_, zeros_;                   // For each column.
};

Encoded encode_kernel(const Encoding& encoding, const EncodeBand& band) {
  HWY_ASSERT(band.codes.size() * 8 == band.values.size() * encoding.bits);
  return BandEncoder(encoding, band).run();
}

}  // namespace
}  // namespace graftfs::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graftfs {

HWY_EXPORT(encode_kernel);

float code_range(CodeKind kind, unsigned bits) {
  if (kind == CodeKind::E4M3) return 448;
  return kind == CodeKind::E2M1 ? 6 : static_cast<float>(1U << (bits - 1)) - 0.5F;
}

Encoded encode(const Encoding& encoding, const EncodeBand& band) {
  return HWY_DYNAMIC_DISPATCH(encode_kernel)(encoding, band);
}

}  // namespace graftfs
#endif
