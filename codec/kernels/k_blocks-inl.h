// The K-quants, whose blocks of 256 values store each sub-block's scale in a few bits. Codes follow
// from those rounded scales, except that a scale of zero keeps the codes of the search.

#if defined(GRAFTFS_KERNELS_K_BLOCKS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAFTFS_KERNELS_K_BLOCKS_INL_H
#undef GRAFTFS_KERNELS_K_BLOCKS_INL_H
#else
#define GRAFTFS_KERNELS_K_BLOCKS_INL_H
#endif

#include <algorithm>
#include <array>
#include <cmath>

#include "codec/kernels/scale_search-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graftfs::HWY_NAMESPACE {

// A tile whose sub-blocks have a scale and a minimum.
template <size_t kSize>
struct OffsetTile {
  HWY_INLINE OffsetTile(const float* values, RangeSearch search) : top(search.top) {
    for (size_t v = 0; v < kVectors; ++v) {
      x[v].transpose_from(values + kSize * kLanes * v);
      fitters[v].start(x[v], top);
    }
    for (int round = 0; round < search.rounds; ++round) {
      const float range = search.first_stretch + 0.1F * static_cast<float>(round) + top;
      for (size_t v = 0; v < kVectors; ++v) fitters[v].propose(x[v], range, top);
      for (size_t v = 0; v < kVectors; ++v) fitters[v].judge(x[v]);
    }
    for (size_t v = 0; v < kVectors; ++v) {
      scales.set(v * kLanes, fitters[v].best().scale);
      minima.set(v * kLanes, hn::Neg(fitters[v].best().offset));
    }
  }

  // Call this once `scales` and `minima` are rounded.
  HWY_INLINE void choose_codes() {
    for (size_t v = 0; v < kVectors; ++v) {
      const Floats scale = scales.at(v * kLanes), minimum = minima.at(v * kLanes);
      const Fit& fit = fitters[v].best();
      codes.set(v * kLanes, [&](size_t i) GRAFTFS_INLINE {
        const Floats level = hn::IfThenElse(
            scale == floats(0), fit.inverse * (x[v][i] - fit.origin), (x[v][i] + minimum) / scale);
        return truncated(nearest_level(level, 0, top));
      });
    }
  }

  Columns<kSize> x[kVectors];
  RangeFitter<kSize> fitters[kVectors];
  PerSubBlock scales, minima;
  TileCodes<kSize> codes;
  float top;
};

// Returns the F16 that is a `top`th of the largest number, and the multiple of it nearest to each.
// A negative number wraps around, as it does in ggml.
HWY_INLINE Half fit_multiples(const float* numbers, float top, std::span<uint8_t> multiples) {
  float largest = 0;
  for (size_t i = 0; i < multiples.size(); ++i) largest = std::max(largest, numbers[i]);
  const float inverse = largest > 0 ? top / largest : 0;
  for (size_t i = 0; i < multiples.size(); ++i)
    multiples[i] = static_cast<uint8_t>(nearest_integer(inverse * numbers[i]));
  return nearest_half(largest / top);
}

// Rounds eight numbers to six-bit multiples of one F16.
struct SixBitScales {
  HWY_INLINE void round(float* numbers) {
    std::array<uint8_t, 8> multiples{};
    step = fit_multiples(numbers, 63, multiples);
    for (size_t i = 0; i < 8; ++i) {
      const uint32_t multiple = std::min<uint32_t>(63, multiples[i]);
      (i < 4 ? early : late) |= multiple << i % 4 * 8;
      numbers[i] = step.value * static_cast<float>(multiple);
    }
  }

  HWY_INLINE uint32_t first_word() const { return early | (late & 0x30303030) << 2; }
  HWY_INLINE uint32_t late_nibbles() const { return late & 0x0F0F0F0F; }

  Half step;
  uint32_t early = 0, late = 0;  // Four each, a byte apart.
};

HWY_INLINE void put_offset_codes(const TileCodes<32>& codes, size_t first, bool has_fifth,
                                 BlockWriter& out) {
  for (size_t word = 0; has_fifth && word < 8; ++word) {
    uint32_t fifth = 0;
    for (size_t sub = 0; sub < 8; ++sub) fifth |= codes.bits(first + sub, word, 4, 1) << sub;
    out.put(fifth);
  }
  for (size_t sub = first; sub < first + 8; sub += 2)
    for (size_t word = 0; word < 8; ++word)
      out.put(codes.bits(sub, word, 0, 4) | codes.bits(sub + 1, word, 0, 4) << 4);
}

inline HWY_NOINLINE void encode_offset_blocks(Dtype dtype, const float* values, BlockWriter out) {
  OffsetTile<32> tile(values,
                      dtype == Dtype::Q4_K ? RangeSearch{15, -1, 21} : RangeSearch{31, -0.5F, 16});
  SixBitScales stored_scales[kSubBlocks / 8], stored_minima[kSubBlocks / 8];
  for (size_t block = 0; block < kSubBlocks / 8; ++block) {
    stored_scales[block].round(tile.scales.values + 8 * block);
    stored_minima[block].round(tile.minima.values + 8 * block);
  }
  tile.choose_codes();
  for (size_t block = 0; block < kSubBlocks / 8; ++block) {
    const SixBitScales &scale = stored_scales[block], &minimum = stored_minima[block];
    out.put(std::array{scale.step.bits, minimum.step.bits});
    out.put(std::array{scale.first_word(), minimum.first_word(),
                       scale.late_nibbles() | minimum.late_nibbles() << 4});
    put_offset_codes(tile.codes, 8 * block, dtype == Dtype::Q5_K, out);
  }
}

// Rounds sixteen numbers to signed-byte multiples of one F16.
struct ByteMultiples {
  HWY_INLINE void round(float* numbers) {
    const float extreme = extreme_of(numbers, 16);
    is_negligible = std::abs(extreme) < kNegligible;
    if (is_negligible) return;
    const float inverse = -128 / extreme;
    step = nearest_half(1 / inverse);
    for (size_t i = 0; i < 16; ++i) {
      multiples[i] = static_cast<int8_t>(std::min(127, nearest_integer(inverse * numbers[i])));
      numbers[i] = step.value * static_cast<float>(multiples[i]);
    }
  }

  bool is_negligible = false;
  Half step;
  std::array<int8_t, 16> multiples{};
};

// Two bits of each code of a block, from bit `shift` on.
HWY_INLINE void put_bit_pairs(const TileCodes<16>& codes, size_t first, unsigned shift,
                              BlockWriter& out) {
  for (const size_t sub : {0, 1, 8, 9}) {
    for (size_t word = 0; word < 4; ++word) {
      const auto pair = [&](size_t n) GRAFTFS_INLINE {
        return codes.bits(first + sub + n, word, shift, 2) << n;
      };
      out.put(pair(0) | pair(2) | pair(4) | pair(6));
    }
  }
}

HWY_INLINE void put_six_bit_codes(const TileCodes<16>& codes, size_t first, BlockWriter& out) {
  for (const size_t sub : {0, 1, 2, 3, 8, 9, 10, 11})
#pragma GCC unroll 4
    for (size_t word = 0; word < 4; ++word)
      out.put(codes.bits(first + sub, word, 0, 4) | codes.bits(first + sub + 4, word, 0, 4) << 4);
  put_bit_pairs(codes, first, 4, out);
}

inline HWY_NOINLINE void encode_q6_k_blocks(Dtype /*dtype*/, const float* values, BlockWriter out) {
  Columns<16> x[kVectors];
  PerSubBlock scales, inverses;
  for (size_t v = 0; v < kVectors; ++v) {
    x[v].transpose_from(values + 16 * kLanes * v);
    const Fit fit = SymmetricFitter(x[v]).fit();
    scales.set(v * kLanes, fit.scale);
    inverses.set(v * kLanes, fit.inverse);
  }
  ByteMultiples stored[kSubBlocks / 16];
  for (size_t block = 0; block < kSubBlocks / 16; ++block)
    stored[block].round(scales.values + 16 * block);

  TileCodes<16> codes;
  for (size_t v = 0; v < kVectors; ++v) {
    const Floats scale = scales.at(v * kLanes), inverse = inverses.at(v * kLanes);
    const auto keeps_search = scale == floats(0);
    const auto is_blank = hn::And(keeps_search, inverse == floats(0));
    codes.set(v * kLanes, [&](size_t i) GRAFTFS_INLINE {
      const Floats level = hn::IfThenElse(keeps_search, inverse * x[v][i], x[v][i] / scale);
      return truncated(hn::IfThenZeroElse(is_blank, nearest_level(level, -32, 31) + floats(32)));
    });
  }
  for (size_t block = 0; block < kSubBlocks / 16; ++block) {
    if (stored[block].is_negligible)
      out.put(std::array<std::byte, 192>{});
    else
      put_six_bit_codes(codes, 16 * block, out);
    out.put(stored[block].multiples);
    out.put(stored[block].step.bits);
  }
}

inline HWY_NOINLINE void encode_q2_k_blocks(Dtype /*dtype*/, const float* values, BlockWriter out) {
  OffsetTile<16> tile(values, {3, -0.5F, 16});
  std::array<uint8_t, 16> nibbles[kSubBlocks / 16];
  std::array<uint16_t, 2> steps[kSubBlocks / 16];
  for (size_t block = 0; block < kSubBlocks / 16; ++block) {
    float *scales = tile.scales.values + 16 * block, *minima = tile.minima.values + 16 * block;
    std::array<uint8_t, 16> upper{};
    const Half scale = fit_multiples(scales, 15, nibbles[block]);
    const Half minimum = fit_multiples(minima, 15, upper);
    steps[block] = {scale.bits, minimum.bits};
    for (size_t i = 0; i < 16; ++i) {
      uint8_t& both = nibbles[block][i];
      both = static_cast<uint8_t>(both | upper[i] << 4);
      scales[i] = scale.value * static_cast<float>(both & 15);
      minima[i] = minimum.value * static_cast<float>(both >> 4);
    }
  }
  tile.choose_codes();
  for (size_t block = 0; block < kSubBlocks / 16; ++block) {
    out.put(nibbles[block]);
    put_bit_pairs(tile.codes, 16 * block, 0, out);
    out.put(steps[block]);
  }
}

// Rounds sixteen numbers to signed six-bit multiples of one F16.
struct SignedSixBitScales {
  HWY_INLINE void round(float* numbers) {
    const float extreme = extreme_of(numbers, 16);
    if (extreme == 0) return;
    const float inverse = -32 / extreme;
    step = nearest_half(1 / inverse);
    for (size_t i = 0; i < 16; ++i) {
      const int multiple = std::min(31, nearest_integer(inverse * numbers[i]));
      packed[i % 8] |= ((multiple + 32) & 15) << i / 8 * 4;
      packed[8 + i % 4] |= (multiple + 32) >> 4 << i / 4 * 2;
      numbers[i] = step.value * static_cast<float>(multiple);
    }
  }

  Half step;
  std::array<uint8_t, 12> packed{};
};

inline HWY_NOINLINE void encode_q3_k_blocks(Dtype /*dtype*/, const float* values, BlockWriter out) {
  Columns<16> x[kVectors], levels[kVectors];
  PerSubBlock scales;
  for (size_t v = 0; v < kVectors; ++v) {
    x[v].transpose_from(values + 16 * kLanes * v);
    scales.set(v * kLanes, fit_by_sweeps(x[v], levels[v]));
  }
  SignedSixBitScales stored[kSubBlocks / 16];
  for (size_t block = 0; block < kSubBlocks / 16; ++block)
    stored[block].round(scales.values + 16 * block);

  TileCodes<16> codes;
  for (size_t v = 0; v < kVectors; ++v) {
    const Floats scale = scales.at(v * kLanes);
    codes.set(v * kLanes, [&](size_t i) GRAFTFS_INLINE {
      const Floats level = nearest_level(x[v][i] / scale, -4, 3);
      return truncated(hn::IfThenElse(scale == floats(0), levels[v][i], level) + floats(4));
    });
  }
  for (size_t block = 0; block < kSubBlocks / 16; ++block) {
    for (size_t word = 0; word < 8; ++word) {
      uint32_t third = 0;
      for (size_t n = 0; n < 8; ++n)
        third |= codes.bits(16 * block + 2 * n + word / 4, word % 4, 2, 1) << n;
      out.put(third);
    }
    put_bit_pairs(codes, 16 * block, 0, out);
    out.put(stored[block].packed);
    out.put(stored[block].step.bits);
  }
}

}  // namespace graftfs::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
