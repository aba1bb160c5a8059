// The quantizers that divide each group by one scale. Their formats are in rules-inl.h.

#include <algorithm>
#include <cmath>
#include <limits>

#include "codec/quantize.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/kernels/symmetric.cpp"
#include <hwy/foreach_target.h>

#include "codec/kernels/groups-inl.h"
#include "codec/kernels/nvfp4_steps-inl.h"
#include "codec/kernels/rules-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graftfs::HWY_NAMESPACE {
namespace {

template <Dtype T>
HWY_INLINE void store_scales(const FloatScales& scales, Bytes out, size_t first, size_t count) {
  store<T>(scales.divisor, &out[first * kWidth<T>], count);
}

template <Dtype T>
HWY_INLINE void store_scales(const ByteScales& scales, Bytes out, size_t first, size_t count) {
  store_codes(scales.stored, &out[first], count);
}

// For magnitudes, among which it keeps a NaN.
struct PickLargerBits {
  HWY_INLINE Floats operator()(Floats a, Floats b) const {
    return hn::BitCast(FloatTag(), hn::Max(hn::BitCast(IntTag(), a), hn::BitCast(IntTag(), b)));
  }
};

// Leaves the largest magnitude of each group in `peaks`, and returns the largest of all. Short
// groups gain from a `group_size` that is a constant.
template <Dtype T, typename Size>
HWY_NOINLINE float find_peaks(const std::byte* values, size_t groups, Size group_size,
                              float* peaks) {
  GroupExtremes lanes;
  for (size_t group = 0; group < groups; ++group, values += group_size * kWidth<T>) {
    if (is_paired<T>(group_size)) {
      Words largest = pair_magnitudes(load_pairs(values));
      visit_pairs(values, group_size, [&](size_t, Words pairs) GRAFTFS_INLINE {
        largest = PickLargerHalves()(largest, pair_magnitudes(pairs));
      });
      lanes.set(group, from_bits(largest));
    } else {
      Peak peak;
      visit_group<T>(values, group_size, [&](size_t, Floats x) GRAFTFS_INLINE { peak.add(x); });
      lanes.set(group, peak.lanes());
    }
  }
  lanes.pad(groups);

  Peak overall;
  for (size_t group = 0; group < groups; group += kLanes) {
    const Floats found = T == Dtype::BF16
                             ? larger_of_pair(bits_of(lanes.reduce(group, PickLargerHalves())))
                             : lanes.reduce(group, PickLargerBits());
    overall.add(found);
    store_aligned(found, peaks + group);
  }
  return overall.value();
}

template <Dtype T, typename Rule>
HWY_NOINLINE bool quantize_groups(const GroupRun& run, const Rule rule,
                                  float peak_limit = std::numeric_limits<float>::infinity()) {
  const size_t group_size = run.group_size;
  HWY_ALIGN float peaks[kTileGroups];
  HWY_ALIGN float divisors[kTileGroups];

  return encode_tiles<T>(run, [&](const std::byte* values, size_t first, size_t groups,
                                  std::byte* codes) GRAFTFS_INLINE {
    if (!(find_peaks<T>(values, groups, group_size, peaks) < peak_limit)) return false;

    for (size_t group = 0; group < groups; group += kLanes) {
      const auto scales = rule.scales(load_aligned(peaks + group));
      store_scales<T>(scales, run.scales, first + group, groups - group);
      store_aligned(scales.divisor, divisors + group);
    }

    for (size_t group = 0; group < groups; ++group, codes += group_size) {
      prefetch_next_tile<T>(values + group * group_size * kWidth<T>, group_size);
      const Floats divisor = floats(divisors[group]);
      encode_group<T>(values + group * group_size * kWidth<T>, group_size, codes,
                      [&](Floats x) GRAFTFS_INLINE { return rule.code(x / divisor); });
    }
    return true;
  });
}

HWY_NOINLINE bool quantize_nvfp4_by_steps(const GroupRun& run, float global_scale) {
  constexpr Dtype T = Dtype::BF16;
  constexpr std::integral_constant<size_t, kSmallestGroup> group_size;
  const Nvfp4Rule<T> rule{global_scale};
  const Nvfp4Steps steps(global_scale);
  HWY_ALIGN float peaks[kTileGroups];

  return encode_tiles<T>(run, [&](const std::byte* values, size_t first, size_t groups,
                                  std::byte* codes) GRAFTFS_INLINE {
    if (!std::isfinite(find_peaks<T>(values, groups, group_size, peaks))) return false;
    const Bytes scales = run.scales.subspan(first, groups);
    for (size_t group = 0; group < groups; group += kLanes)
      store_scales<T>(rule.scales(load_aligned(peaks + group)), scales, group, groups - group);
    for (const std::byte scale : scales) {
      prefetch_next_tile<T>(values, kSmallestGroup);
      steps.encode(values, scale, codes);
      values += kSmallestGroup * kWidth<T>;
      codes += kSmallestGroup;
    }
    return true;
  });
}

bool symmetric_kernel(const GroupRun& run, SymmetricFormat format, float global_scale) {
  return with_plain_float(run.dtype, [&]<Dtype T>(DtypeTag<T>) HWY_ATTR {
    switch (format) {
      case SymmetricFormat::Integer:
        return quantize_groups<T>(run, IntegerRule<T>{static_cast<float>(1U << (run.bits - 1))});
      case SymmetricFormat::Nvfp4:
        if (T == Dtype::BF16 && Nvfp4Steps::suits(global_scale))
          return quantize_nvfp4_by_steps(run, global_scale);
        return quantize_groups<T>(run, Nvfp4Rule<T>{global_scale});
      case SymmetricFormat::Mxfp4:
        return quantize_groups<T>(run, Mxfp4Rule<T>(), Mxfp4Rule<T>::kPeakLimit);
      case SymmetricFormat::MlxNvfp4:
        return quantize_groups<T>(run, MlxNvfp4Rule<T>());
      case SymmetricFormat::MlxMxfp4:
        return quantize_groups<T>(run, MlxMxfp4Rule<T>());
      case SymmetricFormat::MlxMxfp8:
        return quantize_groups<T>(run, MlxMxfp8Rule<T>());
    }
    return false;
  });
}

// 448 * 6 over the magnitude, by way of a rounded reciprocal as torch divides a number by a tensor.
float global_scale_kernel(Dtype dtype, float largest_magnitude) {
  return with_plain_float(dtype, [&]<Dtype T>(DtypeTag<T>) HWY_ATTR {
    const float magnitude = std::max(largest_magnitude, T == Dtype::F16 ? 0x1p-14F : 0x1p-126F);
    const float scale = hn::GetLane(round_to<T>(round_to<T>(floats(1 / magnitude)) * floats(2688)));
    return std::isinf(scale) ? 1 : scale;
  });
}

}  // namespace
}  // namespace graftfs::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graftfs {

HWY_EXPORT(symmetric_kernel);
HWY_EXPORT(global_scale_kernel);

bool quantize_symmetric(const GroupRun& run, SymmetricFormat format, float global_scale) {
  return HWY_DYNAMIC_DISPATCH(symmetric_kernel)(run, format, global_scale);
}

float nvfp4_global_scale(Dtype dtype, float largest_magnitude) {
  return HWY_DYNAMIC_DISPATCH(global_scale_kernel)(dtype, largest_magnitude);
}

}  // namespace graftfs
#endif
