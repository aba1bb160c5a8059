// MLX affine quantization, as mx.quantize computes it on the CPU.

#include <limits>

#include "codec/quantize.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/kernels/affine.cpp"
#include <hwy/foreach_target.h>

#include "codec/kernels/groups-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graftfs::HWY_NAMESPACE {
namespace {

// Ties to even. Highway's scalar Round goes through an integer and misses near a half.
HWY_INLINE Floats nearest_integer(Floats values) {
  const Floats whole = floats(0x1p23F);
  const Floats size = magnitude_of(values);
  return hn::CopySignToAbs(hn::IfThenElse(size < whole, size + whole - whole, size), values);
}

struct AffineGrid {
  Floats scale;
  Floats bias;
};

// The grid starts at the extreme farther from zero, and is stretched so that zero is on it.
HWY_INLINE AffineGrid fit_grid(Floats low, Floats high, float top_code) {
  const Floats step = hn::Max((high - low) / floats(top_code), floats(1e-7F));
  const auto from_low = magnitude_of(low) > magnitude_of(high);
  const Floats edge = hn::IfThenElse(from_low, low, high);
  const Floats scale = hn::IfThenElse(from_low, step, hn::Neg(step));
  const Floats steps_from_zero = nearest_integer(edge / scale);
  const auto at_zero = steps_from_zero == floats(0);
  return {hn::IfThenElse(at_zero, scale, edge / hn::IfThenElse(at_zero, scale, steps_from_zero)),
          hn::IfThenZeroElse(at_zero, edge)};
}

template <Dtype T>
bool quantize_affine_groups(const GroupRun& run, Bytes stored_biases) {
  const size_t group_size = run.group_size;
  const auto top_code = static_cast<float>((1U << run.bits) - 1);
  GroupExtremes lows, highs;
  HWY_ALIGN float divisors[kTileGroups];
  HWY_ALIGN float biases[kTileGroups];

  return encode_tiles<T>(run, [&](const std::byte* values, size_t first, size_t groups,
                                  std::byte* codes) GRAFTFS_INLINE {
    Peak peak;
    Words paired_peak = words(0);
    for (size_t group = 0; group < groups; ++group) {
      Floats low = floats(std::numeric_limits<float>::max());
      Floats high = hn::Neg(low);
      const std::byte* start = values + group * group_size * kWidth<T>;
      if (is_paired<T>(group_size)) {
        visit_pairs(start, group_size, [&](size_t, Words pairs) GRAFTFS_INLINE {
          low = hn::Min(low, hn::Min(even_of(pairs), odd_of(pairs)));
          high = hn::Max(high, hn::Max(even_of(pairs), odd_of(pairs)));
          paired_peak = PickLargerHalves()(paired_peak, pair_magnitudes(pairs));
        });
      } else {
        visit_group<T>(start, group_size, [&](size_t, Floats x) GRAFTFS_INLINE {
          low = hn::Min(low, x);
          high = hn::Max(high, x);
          peak.add(x);
        });
      }
      lows.set(group, low);
      highs.set(group, high);
    }
    peak.add(larger_of_pair(paired_peak));
    lows.pad(groups);
    highs.pad(groups);

    for (size_t group = 0; group < groups; group += kLanes) {
      const auto [scale, bias] =
          fit_grid(lows.reduce(group, PickSmaller()), highs.reduce(group, PickLarger()), top_code);
      peak.add(scale);
      store<T>(scale, &run.scales[(first + group) * kWidth<T>], groups - group);
      store<T>(bias, &stored_biases[(first + group) * kWidth<T>], groups - group);
      // Only a group of one huge constant has a scale of zero, and its codes are zero.
      store_aligned(hn::IfThenElse(scale == floats(0), floats(1), scale), divisors + group);
      store_aligned(bias, biases + group);
    }
    if (!peak.fits<T>()) return false;

    for (size_t group = 0; group < groups; ++group, codes += group_size) {
      prefetch_next_tile<T>(values + group * group_size * kWidth<T>, group_size);
      const Floats divisor = floats(divisors[group]);
      const Floats bias = floats(biases[group]);
      encode_group<T>(values + group * group_size * kWidth<T>, group_size, codes,
                      [&](Floats x) GRAFTFS_INLINE {
                        // No value lies before the grid's start, so only its end needs a clamp.
                        return integer_code(hn::Min((x - bias) / divisor, floats(top_code)));
                      });
    }
    return true;
  });
}

bool affine_kernel(const GroupRun& run, Bytes biases) {
  return with_plain_float(run.dtype, [&]<Dtype T>(DtypeTag<T>) HWY_ATTR {
    return quantize_affine_groups<T>(run, biases);
  });
}

}  // namespace
}  // namespace graftfs::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graftfs {

HWY_EXPORT(affine_kernel);

bool quantize_mlx_affine(const GroupRun& run, Bytes biases) {
  return HWY_DYNAMIC_DISPATCH(affine_kernel)(run, biases);
}

}  // namespace graftfs
#endif
