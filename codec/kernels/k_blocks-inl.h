// Q4_K, Q5_K and Q6_K, whose blocks of 256 values store each sub-block's scale in a few bits. Codes
// follow from those rounded scales, except that a scale of zero keeps the codes of the search.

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

inline constexpr size_t kVectors = kSubBlocks / kLanes;

struct Half {
  float value = 0;
  uint16_t bits = 0;
};

HWY_INLINE Half nearest_half(float exact) {
  Half half{hn::GetLane(round_to<Dtype::F16>(floats(exact)))};
  store<Dtype::F16>(floats(exact), reinterpret_cast<std::byte*>(&half.bits), 1);
  return half;
}

// Eight numbers as six-bit multiples of one F16, to which it rounds them.
struct SixBitScales {
  HWY_INLINE void round(float* numbers) {
    float largest = 0;
    for (size_t i = 0; i < 8; ++i) largest = std::max(largest, numbers[i]);
    const float inverse = largest > 0 ? 63 / largest : 0;
    unit = nearest_half(largest / 63);
    for (size_t i = 0; i < 8; ++i) {
      // A negative number wraps around, as it does in ggml.
      const uint32_t multiple = std::min(63, nearest_integer(inverse * numbers[i]) & 0xFF);
      (i < 4 ? early : late) |= multiple << i % 4 * 8;
      numbers[i] = unit.value * static_cast<float>(multiple);
    }
  }

  HWY_INLINE uint32_t first_word() const { return early | (late & 0x30303030) << 2; }
  HWY_INLINE uint32_t late_nibbles() const { return late & 0x0F0F0F0F; }

  Half unit;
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
  const RangeSearch search =
      dtype == Dtype::Q4_K ? RangeSearch{15, -1, 21} : RangeSearch{31, -0.5F, 16};
  Columns<32> x[kVectors];
  RangeFitter fitters[kVectors];
  for (size_t v = 0; v < kVectors; ++v) {
    x[v].transpose_from(values + 32 * kLanes * v);
    fitters[v].start(x[v], search.top);
  }
  for (int round = 0; round < search.rounds; ++round) {
    const float range = search.first_stretch + 0.1F * static_cast<float>(round) + search.top;
    for (size_t v = 0; v < kVectors; ++v) fitters[v].propose(x[v], range, search.top);
    for (size_t v = 0; v < kVectors; ++v) fitters[v].judge(x[v]);
  }

  PerSubBlock scales, minima;
  for (size_t v = 0; v < kVectors; ++v) {
    scales.set(v * kLanes, fitters[v].best().scale);
    minima.set(v * kLanes, hn::Neg(fitters[v].best().offset));
  }
  SixBitScales stored_scales[kSubBlocks / 8], stored_minima[kSubBlocks / 8];
  for (size_t block = 0; block < kSubBlocks / 8; ++block) {
    stored_scales[block].round(scales.values + 8 * block);
    stored_minima[block].round(minima.values + 8 * block);
  }

  TileCodes<32> codes;
  for (size_t v = 0; v < kVectors; ++v) {
    const Floats scale = scales.at(v * kLanes), minimum = minima.at(v * kLanes);
    const Fit& fit = fitters[v].best();
    codes.set(v * kLanes, [&](size_t i) GRAFTFS_INLINE {
      const Floats level = hn::IfThenElse(scale == floats(0), fit.inverse * (x[v][i] - fit.origin),
                                          (x[v][i] + minimum) / scale);
      return truncated(nearest_level(level, 0, search.top));
    });
  }
  for (size_t block = 0; block < kSubBlocks / 8; ++block) {
    const SixBitScales &scale = stored_scales[block], &minimum = stored_minima[block];
    out.put(std::array{scale.unit.bits, minimum.unit.bits});
    out.put(std::array{scale.first_word(), minimum.first_word(),
                       scale.late_nibbles() | minimum.late_nibbles() << 4});
    put_offset_codes(codes, 8 * block, dtype == Dtype::Q5_K, out);
  }
}

// Sixteen numbers as signed bytes times one F16, to which it rounds them.
struct ByteMultiples {
  HWY_INLINE void round(float* numbers) {
    float extreme = 0;
    for (size_t i = 0; i < 16; ++i)
      if (std::abs(numbers[i]) > std::abs(extreme)) extreme = numbers[i];
    is_negligible = std::abs(extreme) < kNegligible;
    if (is_negligible) return;
    const float inverse = -128 / extreme;
    unit = nearest_half(1 / inverse);
    for (size_t i = 0; i < 16; ++i) {
      multiples[i] = static_cast<int8_t>(std::min(127, nearest_integer(inverse * numbers[i])));
      numbers[i] = unit.value * static_cast<float>(multiples[i]);
    }
  }

  bool is_negligible = false;
  Half unit;
  std::array<int8_t, 16> multiples{};
};

HWY_INLINE void put_six_bit_codes(const TileCodes<16>& codes, size_t first, BlockWriter& out) {
  for (const size_t sub : {0, 1, 2, 3, 8, 9, 10, 11})
#pragma GCC unroll 4
    for (size_t word = 0; word < 4; ++word)
      out.put(codes.bits(first + sub, word, 0, 4) | codes.bits(first + sub + 4, word, 0, 4) << 4);
  for (const size_t sub : {0, 1, 8, 9}) {
    for (size_t word = 0; word < 4; ++word) {
      const auto high = [&](size_t n)
                            GRAFTFS_INLINE { return codes.bits(first + sub + n, word, 4, 2) << n; };
      out.put(high(0) | high(2) | high(4) | high(6));
    }
  }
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
    out.put(stored[block].unit.bits);
  }
}

}  // namespace graftfs::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
