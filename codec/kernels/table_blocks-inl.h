// The types whose codes stand for unevenly spaced levels: IQ4, FP4 and FP8.

#if defined(GRAFTFS_KERNELS_TABLE_BLOCKS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAFTFS_KERNELS_TABLE_BLOCKS_INL_H
#undef GRAFTFS_KERNELS_TABLE_BLOCKS_INL_H
#else
#define GRAFTFS_KERNELS_TABLE_BLOCKS_INL_H
#endif

#include <algorithm>
#include <cmath>

#include "codec/kernels/codes-inl.h"
#include "codec/kernels/ggml_layouts.h"
#include "codec/kernels/scale_search-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graftfs::HWY_NAMESPACE {

using LevelTable = std::array<float, 16>;

// The least value that is given each code of IQ4, the codes, and their levels.
inline constexpr auto kIq4Tables = [] {
  struct {
    LevelTable bounds, codes, levels;
  } tables{};
  for (size_t code = 0; code < 16; ++code) {
    tables.codes[code] = static_cast<float>(code);
    tables.levels[code] = kIq4Levels[code];
    if (code > 0) tables.bounds[code] = (tables.levels[code - 1] + tables.levels[code]) / 2;
  }
  return tables;
}();

// The entry of the level that is nearest to the value.
HWY_INLINE Floats nearest_iq4(Floats value, const LevelTable& entries) {
  Floats entry = floats(entries[15]);
#pragma GCC unroll 15
  for (size_t code = 15; code > 0; --code)
    entry =
        hn::IfThenElse(value < floats(kIq4Tables.bounds[code]), floats(entries[code - 1]), entry);
  return entry;
}

// Puts the extreme value at 127, and then at each level from -134 to -120. Each value is weighted
// by its square.
HWY_INLINE Floats fit_iq4_scale(const Columns<32>& x) {
  const Floats extreme = x.extreme();
  Floats scale = floats(0), gain = floats(0);
  for (int trial = 0; trial < 16; ++trial) {
    const Floats inverse = trial == 0 ? floats(1) / (extreme / floats(127))
                                      : floats(static_cast<float>(trial - 135)) / extreme;
    Floats sum_lx = floats(0), sum_ll = floats(0);
    for (size_t i = 0; i < 32; ++i) {
      const Floats level = nearest_iq4(inverse * x[i], kIq4Tables.levels);
      const Floats weighted = x[i] * x[i] * level;
      sum_lx += weighted * x[i];
      sum_ll += weighted * level;
    }
    auto wins = sum_ll > floats(0);
    if (trial > 0) wins = hn::And(wins, sum_lx * sum_lx > gain * sum_ll);
    scale = hn::IfThenElse(wins, sum_lx / sum_ll, scale);
    gain = hn::IfThenElse(wins, scale * sum_lx, gain);
  }
  return hn::IfThenZeroElse(magnitude_of(extreme) < floats(kNegligible), scale);
}

// IQ4_XS stores eight scales as six-bit multiples of one F16. Its codes follow from those multiples
// before that F16 is rounded.
struct Iq4Scales {
  HWY_INLINE void round(float* numbers) {
    const float exact = -extreme_of(numbers, 8) / 32, inverse = exact != 0 ? 1 / exact : 0;
    step = nearest_half(exact).bits;
    for (size_t i = 0; i < 8; ++i) {
      const int multiple = std::clamp(nearest_integer(inverse * numbers[i]), -32, 31);
      high |= (multiple + 32) >> 4 << 2 * i;
      low |= static_cast<uint32_t>((multiple + 32) & 15) << 4 * i;
      numbers[i] = exact * static_cast<float>(multiple);
    }
  }

  uint16_t step = 0, high = 0;
  uint32_t low = 0;
};

inline HWY_NOINLINE void encode_iq4_blocks(Dtype dtype, const float* values, BlockWriter out) {
  Columns<32> x[kVectors];
  PerSubBlock scales;
  HalfScales own_scales;
  for (size_t v = 0; v < kVectors; ++v) {
    x[v].transpose_from(values + 32 * kLanes * v);
    scales.set(v * kLanes, fit_iq4_scale(x[v]));
    own_scales.set(v * kLanes, scales.at(v * kLanes));
  }
  Iq4Scales shared[kSubBlocks / 8];
  for (size_t block = 0; dtype == Dtype::IQ4_XS && block < kSubBlocks / 8; ++block)
    shared[block].round(scales.values + 8 * block);

  TileCodes<32> codes;
  for (size_t v = 0; v < kVectors; ++v) {
    const Floats scale = scales.at(v * kLanes);
    const Floats inverse = hn::IfThenZeroElse(scale == floats(0), floats(1) / scale);
    for (size_t i = 0; i < 32; ++i) x[v].set(i, nearest_iq4(inverse * x[v][i], kIq4Tables.codes));
    codes.set(v * kLanes, [&](size_t i) GRAFTFS_INLINE { return truncated(x[v][i]); });
  }
  for (size_t sub = 0; sub < kSubBlocks; ++sub) {
    if (dtype == Dtype::IQ4_NL)
      out.put(own_scales.bits[sub]);
    else if (sub % 8 == 0)
      out.put(shared[sub / 8]);
    put_nibbles(codes, sub, out);
  }
}

// The logarithm is rounded to F32 first, as in ggml. There an exponent under 0 wraps around.
HWY_INLINE uint8_t mxfp4_scale(float largest) {
  const float power = std::floor(static_cast<float>(std::log2(double{largest})));
  return static_cast<uint8_t>(std::max(power + 125, 0.0F));
}

// Halves round up, as in ggml. There every scale from 248 on becomes 448, which loses up to a bit.
// This gives a NaN for one that E4M3 cannot hold.
HWY_INLINE uint8_t nvfp4_scale(float largest) {
  const float exact = largest / 6;
  if (exact < 0x1p-6F) return static_cast<uint8_t>(std::min(7.0F, exact * 512 + 0.5F));
  const uint32_t code = ((std::bit_cast<uint32_t>(exact) + (1U << 19)) >> 20) - (120U << 3);
  return static_cast<uint8_t>(code < 0x7F ? code : 0xFF);
}

// MXFP4 has sub-blocks of 32, and NVFP4 has four of 16 in a block.
template <size_t kSize>
HWY_NOINLINE void encode_fp4_blocks(Dtype /*dtype*/, const float* values, BlockWriter out) {
  constexpr size_t kInBlock = kSize == 32 ? 1 : 4;
  uint8_t stored[kSubBlocks];
  PerSubBlock scales;
  TileCodes<kSize> codes;
  for (size_t first = 0; first < kSubBlocks; first += kLanes) {
    Columns<kSize> x;
    x.transpose_from(values + kSize * first);
    scales.set(first, magnitude_of(x.extreme()));
    for (size_t sub = first; sub < first + kLanes; ++sub) {
      float& scale = scales.values[sub];
      stored[sub] = kSize == 32 ? mxfp4_scale(scale) : nvfp4_scale(scale);
      scale = kSize == 32 ? halved_mxfp4_scale(stored[sub]) : halved_nvfp4_scale(stored[sub]);
    }
    for (size_t i = 0; i < kSize; ++i) {
      const Floats size = magnitude_of(x[i]);
      const Floats sign = hn::IfThenElseZero(x[i] < floats(0), floats(8));
      Floats code = floats(0), least = size;
#pragma GCC unroll 7
      for (size_t other = 1; other < 8; ++other) {
        const Floats error = magnitude_of(floats(kFp4Levels[other]) * scales.at(first) - size);
        code = hn::IfThenElse(error < least, floats(static_cast<float>(other)) + sign, code);
        least = hn::Min(least, error);
      }
      x.set(i, code);
    }
    codes.set(first, [&](size_t i) GRAFTFS_INLINE { return truncated(x[i]); });
  }
  for (size_t first = 0; first < kSubBlocks; first += kInBlock) {
    for (size_t sub = first; sub < first + kInBlock; ++sub) out.put(stored[sub]);
    for (size_t sub = first; sub < first + kInBlock; ++sub) put_nibbles(codes, sub, out);
  }
}

// This gives a NaN for a value that would not round to 448 or less, where ggml saturates.
inline HWY_NOINLINE void encode_fp8_values(Dtype /*dtype*/, const float* values, BlockWriter out) {
  for (size_t i = 0; i < 32 * kSubBlocks; i += kLanes) {
    const Floats x = load_aligned(values + i);
    const Floats nan = hn::IfThenElseZero(magnitude_of(x) > floats(464), from_bits(words(0x7F)));
    std::array<std::byte, kLanes> codes;
    store_unsigned<uint8_t>(e4m3_code(x) | bits_of(nan), codes.data());
    out.put(codes);
  }
}

}  // namespace graftfs::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
