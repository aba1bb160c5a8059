// Q8_0, Q4_0, Q4_1, Q5_0 and Q5_1, whose blocks are single sub-blocks of 32 values. They search for
// their scales only if they have importances.

#if defined(GRAFTFS_KERNELS_SMALL_BLOCKS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAFTFS_KERNELS_SMALL_BLOCKS_INL_H
#undef GRAFTFS_KERNELS_SMALL_BLOCKS_INL_H
#else
#define GRAFTFS_KERNELS_SMALL_BLOCKS_INL_H
#endif

#include <limits>

#include "codec/kernels/range_search-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graftfs::HWY_NAMESPACE {

// `code_of(value, inverse)` gives a code from the scale's reciprocal.
HWY_INLINE void set_codes_by_scale(ColumnSpan x, Floats scale, TileCodes& codes,
                                   const auto& code_of) {
  const Floats inverse = reciprocal_or_zero(scale);
  const auto overflows = magnitude_of(inverse) == floats(std::numeric_limits<float>::infinity());
  const Floats finite = hn::IfThenZeroElse(overflows, inverse);
  codes.set(0, 32, [&](size_t i) GRAFTFS_INLINE { return code_of(x[i], finite); });
  // Where the reciprocal overflows, ggml's conversions give 0 on x86.
  if (!hn::AllFalse(FloatTag(), overflows)) codes.clear(32, hn::RebindMask(WordTag(), overflows));
}

inline HWY_NOINLINE void put_small_codes(const TileCodes& codes, bool has_fifth, BlockWriter& out) {
  if (has_fifth) {
    Words all = words(0);
    // The product gathers the lowest bit of each byte in its top four.
    for (size_t place = 0; place < 32; place += 4)
      all = hn::ShiftRight<4>(all) |
            (codes.bits(place, 4, 1) * words(0x10204080) & words(0xF0000000));
    out.put<uint32_t>(all);
  }
  codes.pack(0, 16, 0, 4, out);
}

inline HWY_NOINLINE void encode_q8_0_blocks(Dtype /*dtype*/, BlockTile& tile, BlockWriter& out) {
  TileCodes codes;
  for (size_t block = 0; block < kLaneValues / 32; ++block) {
    const ColumnSpan x = tile.x.sub_block(block, 32);
    const Floats scale = largest_of(x) / floats(127);
    set_codes_by_scale(x, scale, codes, [](Floats value, Floats inverse) GRAFTFS_INLINE {
      // Just under a half, so that the sum rounds up only from a half on.
      const Floats scaled = value * inverse;
      return truncated_byte(scaled + hn::CopySignToAbs(floats(0x1.fffffep-2F), scaled));
    });
    out.put_half(scale);
    codes.pack(0, 32, 0, 8, out);
  }
}

// Q4_0 and Q5_0 give the extreme value code 0, and zero the code `half`.
inline HWY_NOINLINE void encode_blocks_around_zero(Dtype dtype, BlockTile& tile, BlockWriter& out) {
  const float half = dtype == Dtype::Q5_0 ? 16 : 8;
  TileCodes codes;
  for (size_t block = 0; block < kLaneValues / 32; ++block) {
    const ColumnSpan x = tile.x.sub_block(block, 32);
    if (tile.has_importances) {
      const SymmetricFit fit = fit_symmetric(x, tile.weights.sub_block(block, 32), half);
      codes.set(0, 32, [&](size_t i) GRAFTFS_INLINE {
        return nearest_byte(fit.level(x[i], half) + floats(half));
      });
      out.put_half(fit.scale);
    } else {
      const Floats scale = extreme_of(x) / floats(-half);
      set_codes_by_scale(x, scale, codes, [=](Floats value, Floats inverse) GRAFTFS_INLINE {
        return truncated_byte(hn::Min(value * inverse + floats(half + 0.5F), floats(2 * half - 1)));
      });
      out.put_half(scale);
    }
    put_small_codes(codes, dtype == Dtype::Q5_0, out);
  }
}

// Q4_1 and Q5_1 count from an offset.
inline HWY_NOINLINE void encode_blocks_from_least(Dtype dtype, BlockTile& tile, BlockWriter& out) {
  const float top = dtype == Dtype::Q5_1 ? 31 : 15;
  RangeFits fits;
  if (tile.has_importances) fit_ranges(tile, {32, top}, fits);
  TileCodes codes;
  for (size_t block = 0; block < kLaneValues / 32; ++block) {
    const ColumnSpan x = tile.x.sub_block(block, 32);
    if (tile.has_importances) {
      codes.set(0, 32, [&](size_t i) GRAFTFS_INLINE {
        return nearest_byte(
            nearest_level(fits.inverses[block] * (x[i] - fits.origins[block]), 0, top));
      });
    } else {
      const ValueRange range = signed_range_of(x);
      const Floats scale = magnitude_of(range.most - range.least) / floats(top);
      set_codes_by_scale(x, scale, codes, [&](Floats value, Floats inverse) GRAFTFS_INLINE {
        return truncated_byte((value - range.least) * inverse + floats(0.5F));
      });
      fits.scales.set(block, scale);
      fits.offsets.set(block, range.least);
    }
    out.put_half(fits.scales[block]);
    out.put_half(fits.offsets[block]);
    put_small_codes(codes, dtype == Dtype::Q5_1, out);
  }
}

}  // namespace graftfs::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
