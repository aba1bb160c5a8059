// The K-quants, whose blocks of 256 values store each sub-block's scale in a few bits. Codes follow
// from those rounded scales, except that a scale of zero keeps the codes of the search.

#if defined(GRAFTFS_KERNELS_K_BLOCKS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAFTFS_KERNELS_K_BLOCKS_INL_H
#undef GRAFTFS_KERNELS_K_BLOCKS_INL_H
#else
#define GRAFTFS_KERNELS_K_BLOCKS_INL_H
#endif

#include <limits>

#include "codec/kernels/codes-inl.h"
#include "codec/kernels/range_search-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graftfs::HWY_NAMESPACE {

// With importances, the error in a sub-block's scale counts for as much as all its values.
HWY_INLINE ColumnSpan sum_weights(const BlockTile& tile, size_t size, PerSubBlock& sums) {
  for (size_t sub = 0; sub < kLaneValues / size; ++sub)
    sums.set(sub, sum_of(tile.weights.sub_block(sub, size)));
  return sums.first(kLaneValues / size);
}

// Numbers as multiples of one step, which is stored as F16.
struct StepMultiples {
  HWY_INLINE Floats value(size_t i) const { return round_to<Dtype::F16>(step[0]) * multiples[i]; }
  HWY_INLINE Words code(size_t i) const { return nearest_byte(multiples[i]); }

  // Makes the step a `top`th of the largest number. A negative number wraps around, as in ggml.
  HWY_INLINE void divide_largest(ColumnSpan numbers, float top) {
    const Floats most = range_of(numbers).most;
    const auto is_positive = most > floats(0);
    const Floats inverse = hn::IfThenElseZero(is_positive, floats(top) / most);
    step.set(0, hn::IfThenElseZero(is_positive, most) / floats(top));
    for (size_t i = 0; i < numbers.size; ++i)
      multiples.set(i, integer_value(nearest_byte(inverse * numbers[i])));
  }

  Columns<1> step;
  PerSubBlock multiples;
};

// A tile whose sub-blocks have a scale and a minimum, which are multiples up to `top_multiple`.
struct OffsetTile {
  HWY_NOINLINE void fit(const BlockTile& tile, const RangeSearch& search, float top_multiple) {
    const size_t count = kLaneValues / search.size;
    fit_ranges(tile, search, fits);
    PerSubBlock lowest, sums;
    for (size_t sub = 0; sub < count; ++sub) lowest.set(sub, hn::Neg(fits.offsets[sub]));
    if (tile.has_importances) {
      const ColumnSpan weights = sum_weights(tile, search.size, sums);
      scales.step.set(
          0, fit_positive(fits.scales.first(count), weights, top_multiple, scales.multiples));
      minima.step.set(0,
                      fit_positive(lowest.first(count), weights, top_multiple, minima.multiples));
    } else {
      scales.divide_largest(fits.scales.first(count), top_multiple);
      minima.divide_largest(lowest.first(count), top_multiple);
    }
  }

  // Call this once the multiples are as they will be stored.
  HWY_NOINLINE void choose_codes(const BlockTile& tile, const RangeSearch& search) {
    const size_t size = search.size;
    const float top = search.top;
    for (size_t sub = 0; sub < kLaneValues / size; ++sub) {
      const ColumnSpan x = tile.x.sub_block(sub, size);
      const Floats scale = scales.value(sub), minimum = minima.value(sub);
      const Floats inverse = fits.inverses[sub], origin = fits.origins[sub];
      codes.set(sub * size, size, [&](size_t i) GRAFTFS_INLINE {
        const Floats level =
            hn::IfThenElse(scale == floats(0), inverse * (x[i] - origin), (x[i] + minimum) / scale);
        return nearest_byte(nearest_level(level, 0, top));
      });
    }
  }

  RangeFits fits;
  StepMultiples scales, minima;
  TileCodes codes;
};

// Two bits of each code, from bit `shift` on.
inline HWY_NOINLINE void put_bit_pairs(const TileCodes& codes, int shift, BlockWriter& out) {
  for (const size_t first : {0, 128}) codes.pack(first, 32, shift, 2, out);
}

// One bit of each code.
inline HWY_NOINLINE void put_single_bits(const TileCodes& codes, int shift, BlockWriter& out) {
  codes.pack(0, 32, shift, 1, out);
}

// Q4_K and Q5_K.
inline HWY_NOINLINE void encode_offset_blocks(Dtype dtype, BlockTile& tile, BlockWriter& out) {
  const bool has_fifth = dtype == Dtype::Q5_K;
  RangeSearch search{32, has_fifth ? 31.0F : 15.0F};
  if (!tile.has_importances) {
    search = {32, search.top, has_fifth ? -0.5F : -1.0F, 0.1F, has_fifth ? 16 : 21};
    for (size_t sub = 0; sub < 8; ++sub) {
      const ColumnSpan x = tile.x.sub_block(sub, 32);
      const Floats rms = hn::Sqrt(sum_of_squares(x, floats(0)) / floats(32));
      for (size_t i = 0; i < 32; ++i) tile.weights.set(32 * sub + i, rms + magnitude_of(x[i]));
    }
  }
  OffsetTile blocks;
  blocks.fit(tile, search, 63);
  for (StepMultiples* each : {&blocks.scales, &blocks.minima}) {
    for (size_t sub = 0; sub < 8; ++sub)
      each->multiples.set(sub, hn::Min(each->multiples[sub], floats(63)));
    out.put_half(each->step[0]);
  }
  // The first four multiples have a byte each, whose top bits are those of the last four.
  Words late_nibbles = words(0);
  for (const StepMultiples* each : {&blocks.scales, &blocks.minima}) {
    TileCodes multiples;
    multiples.set(0, 8, [&](size_t sub) GRAFTFS_INLINE { return each->code(sub); });
    const Words late = multiples.bits(4, 0, 6);
    out.put<uint32_t>(multiples.bits(0, 0, 6) | hn::ShiftLeft<2>(late & words(0x30303030)));
    late_nibbles = hn::ShiftRight<4>(late_nibbles) | hn::ShiftLeft<4>(late & words(0x0F0F0F0F));
  }
  out.put<uint32_t>(late_nibbles);
  blocks.choose_codes(tile, search);
  if (has_fifth) put_single_bits(blocks.codes, 4, out);
  for (size_t first = 0; first < kLaneValues; first += 64) blocks.codes.pack(first, 32, 0, 4, out);
}

inline HWY_NOINLINE void encode_q2_k_blocks(Dtype /*dtype*/, BlockTile& tile, BlockWriter& out) {
  RangeSearch search{16, 3};
  if (!tile.has_importances) {
    search = {16, 3, -0.5F, 0.1F, 16, false};
    for (size_t i = 0; i < kLaneValues; ++i) tile.weights.set(i, magnitude_of(tile.x[i]));
  }
  OffsetTile blocks;
  blocks.fit(tile, search, 15);
  TileCodes nibbles;
  nibbles.set(0, 16, [&](size_t sub) GRAFTFS_INLINE {
    const Words both =
        (blocks.scales.code(sub) | hn::ShiftLeft<4>(blocks.minima.code(sub))) & words(0xFF);
    blocks.scales.multiples.set(sub, integer_value(both & words(15)));
    blocks.minima.multiples.set(sub, integer_value(hn::ShiftRight<4>(both)));
    return both;
  });
  nibbles.pack(0, 16, 0, 8, out);
  blocks.choose_codes(tile, search);
  put_bit_pairs(blocks.codes, 0, out);
  out.put_half(blocks.scales.step[0]);
  out.put_half(blocks.minima.step[0]);
}

// A tile of Q3_K or Q6_K, whose sub-blocks of 16 have levels from -half to half - 1.
struct SymmetricTile {
  HWY_INLINE explicit SymmetricTile(float half_of_levels) : half(half_of_levels) {}

  HWY_NOINLINE void search(const BlockTile& tile) {
    for (size_t sub = 0; sub < 16; ++sub) {
      const ColumnSpan x = tile.x.sub_block(sub, 16);
      const SymmetricFit fit = fit_symmetric(x, tile.weights.sub_block(sub, 16), half);
      exact_scales.set(sub, fit.scale);
      set_levels(sub, x, fit);
    }
  }

  // Puts the extreme value at the least level, and then moves single levels. The weights of a
  // negligible sub-block are too small for any move to win.
  HWY_INLINE void sweep(const BlockTile& tile) {
    PerSubBlock inverses;
    for (size_t sub = 0; sub < 16; ++sub) {
      const ColumnSpan x = tile.x.sub_block(sub, 16);
      const SymmetricFit fit = fit_extreme(x, half, kNegligible);
      inverses.set(sub, fit.inverse);
      set_levels(sub, x, fit);
    }
    sweep_levels(tile.x.first(kLaneValues), tile.weights.first(kLaneValues), 16, -half, half - 1,
                 levels.values, exact_scales);
    for (size_t sub = 0; sub < 16; ++sub)
      exact_scales.set(sub, hn::IfThenZeroElse(inverses[sub] == floats(0), exact_scales[sub]));
  }

  HWY_INLINE void set_levels(size_t sub, ColumnSpan x, SymmetricFit fit) {
    const float own_half = half;
    for (size_t i = 0; i < 16; ++i) levels.set(16 * sub + i, fit.level(x[i], own_half));
  }

  HWY_NOINLINE void choose_codes(const BlockTile& tile) {
    const float own_half = half;
    for (size_t first = 0; first < kLaneValues; first += 16) {
      const Floats scale = scales.value(first / 16);
      codes.set(first, 16, [&](size_t i) GRAFTFS_INLINE {
        const Floats level = nearest_level(tile.x[first + i] / scale, -own_half, own_half - 1);
        return nearest_byte(hn::IfThenElse(scale == floats(0), levels[first + i], level) +
                            floats(own_half));
      });
    }
  }

  float half;
  PerSubBlock exact_scales;
  StepMultiples scales;
  Columns<kLaneValues> levels;
  TileCodes codes;
};

inline HWY_NOINLINE void encode_q6_k_blocks(Dtype /*dtype*/, BlockTile& tile, BlockWriter& out) {
  if (!tile.has_importances) tile.weigh_by_squares();
  SymmetricTile blocks(32);
  blocks.search(tile);
  const SymmetricFit fit = fit_extreme(blocks.exact_scales.first(16), 128, kNegligible);
  // A block whose scales are all negligible is nothing but zero bytes.
  const auto is_blank = fit.inverse == floats(0);
  blocks.scales.step.set(0, fit.scale);
  for (size_t sub = 0; sub < 16; ++sub)
    blocks.scales.multiples.set(
        sub, hn::IfThenZeroElse(is_blank, fit.level(blocks.exact_scales[sub], 128)));
  blocks.choose_codes(tile);
  blocks.codes.clear(kLaneValues, hn::RebindMask(WordTag(), is_blank));
  for (const size_t first : {0, 128}) blocks.codes.pack(first, 64, 0, 4, out);
  put_bit_pairs(blocks.codes, 4, out);
  TileCodes multiples;
  multiples.set(0, 16, [&](size_t sub) GRAFTFS_INLINE { return blocks.scales.code(sub); });
  multiples.pack(0, 16, 0, 8, out);
  out.put_half(fit.scale);
}

inline HWY_NOINLINE void encode_q3_k_blocks(Dtype /*dtype*/, BlockTile& tile, BlockWriter& out) {
  SymmetricTile blocks(4);
  if (tile.has_importances) {
    blocks.search(tile);
  } else {
    tile.weigh_by_squares();
    blocks.sweep(tile);
  }
  const ColumnSpan exact = blocks.exact_scales.first(16);
  PerSubBlock sums;
  const SymmetricFit fit = tile.has_importances
                               ? fit_symmetric(exact, sum_weights(tile, 16, sums), 32)
                               : fit_extreme(exact, 32, std::numeric_limits<float>::denorm_min());
  blocks.scales.step.set(0, fit.scale);
  TileCodes scale_codes;
  scale_codes.set(0, 16, [&](size_t sub) GRAFTFS_INLINE {
    blocks.scales.multiples.set(sub, fit.level(exact[sub], 32));
    return nearest_byte(blocks.scales.multiples[sub] + floats(32));
  });
  blocks.choose_codes(tile);
  put_single_bits(blocks.codes, 2, out);
  put_bit_pairs(blocks.codes, 0, out);
  scale_codes.pack(0, 8, 0, 4, out);
  scale_codes.pack(0, 4, 4, 2, out);
  out.put_half(fit.scale);
}

}  // namespace graftfs::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
