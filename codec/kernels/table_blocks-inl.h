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

// IQ4's levels from the second on. The last is there twice.
alignas(16) inline constexpr CodeLevels kNextIq4Levels = [] {
  CodeLevels next{};
  for (size_t code = 0; code < 16; ++code) next[code] = kIq4Levels[std::min<size_t>(code + 1, 15)];
  return next;
}();

HWY_INLINE Floats level_of_code(const CodeLevels& levels, Words code) {
#if HWY_TARGET == HWY_SCALAR
  return floats(levels[hn::GetLane(code)]);
#else
  const hn::Repartition<int8_t, FloatTag> tag;
  const auto in_top_byte = hn::TableLookupBytes(hn::LoadDup128(tag, levels.data()),
                                                hn::BitCast(tag, hn::ShiftLeft<24>(code)));
  return hn::ConvertTo(FloatTag(), hn::ShiftRight<24>(hn::BitCast(IntTag(), in_top_byte)));
#endif
}

// The levels of a code of IQ4 and of the next. Values from the bound on are nearer to the second.
struct Iq4Pair {
  HWY_INLINE explicit Iq4Pair(Words code)
      : low(level_of_code(kIq4Levels, code)),
        high(level_of_code(kNextIq4Levels, code)),
        bound((low + high) * floats(0.5F)) {}

  Floats low, high, bound;
};

// The codes of the levels that are nearest to 32 values. That of a NaN is the last.
class Iq4Codes {
 public:
  // A CPU has room for few operations that wait on others, so several short loops beat a long one.
  HWY_INLINE void choose(const auto& value_of) {
    Columns<32> values;
    for (size_t i = 0; i < 32; ++i) values.set(i, value_of(i));
    choose_for(values);
  }

  HWY_INLINE Words operator[](size_t i) const { return bits_of(codes_[i]); }

 private:
  HWY_NOINLINE void choose_for(const Columns<32>& values) {
    for (size_t i = 0; i < 32; ++i) {
      // The bound above code c lies between c - 0.36 and c + 0.36 on this line, so the line gives
      // the right code or the one below.
      const Floats line = values[i] * floats(0.072F) + floats(7.375F);
      const Floats guess = clamped(hn::IfThenElse(values[i] < floats(96), line, floats(14)), 0, 14);
      codes_.set(i, from_bits(nearest_byte(guess)));
    }
    for (size_t i = 0; i < 32; ++i) {
      const Words guess = (*this)[i];
      const Floats carry =
          hn::IfThenZeroElse(values[i] < Iq4Pair(guess).bound, from_bits(words(1)));
      codes_.set(i, from_bits(guess + bits_of(carry)));
    }
  }

  Columns<32> codes_;
};

// Puts the extreme value at 127, and then at each level from -134 to -120.
inline HWY_NOINLINE Floats fit_iq4_scale(ColumnSpan x, ColumnSpan weights) {
  const Floats extreme = extreme_of(x);
  const auto inverse_for = [&](int level) GRAFTFS_INLINE {
    return floats(static_cast<float>(level)) / extreme;
  };
  const Floats first_inverse = floats(1) / (extreme / floats(127));
  Floats first_lx = floats(0), first_ll = floats(0);
  Iq4Codes codes;
  codes.choose([&](size_t i) GRAFTFS_INLINE { return first_inverse * x[i]; });
  for (size_t i = 0; i < 32; ++i) {
    const Floats level = level_of_code(kIq4Levels, codes[i]);
    first_lx += weights[i] * level * x[i];
    first_ll += weights[i] * level * level;
  }
  Floats scale = hn::IfThenElseZero(first_ll > floats(0), first_lx / first_ll);
  Floats gain = scale * first_lx;

  // The other trials differ too little for a value to pass two bounds. So each value adds one of
  // two terms to each sum.
  const Floats widest = inverse_for(-134), narrowest = inverse_for(-120);
  Columns<32> bounds, low_lx, low_ll, high_lx, high_ll;
  codes.choose([&](size_t i) GRAFTFS_INLINE { return hn::Min(widest * x[i], narrowest * x[i]); });
  for (size_t i = 0; i < 32; ++i) {
    const Iq4Pair pair(codes[i]);
    const Floats value = x[i], low = weights[i] * pair.low, high = weights[i] * pair.high;
    bounds.set(i, pair.bound);
    low_lx.set(i, low * value);
    low_ll.set(i, low * pair.low);
    high_lx.set(i, high * value);
    high_ll.set(i, high * pair.high);
  }
  for (int level = -134; level <= -120; level += 3) {
    const Floats inverses[] = {inverse_for(level), inverse_for(level + 1), inverse_for(level + 2)};
    Floats sum_lx[] = {floats(0), floats(0), floats(0)},
           sum_ll[] = {floats(0), floats(0), floats(0)};
    for (size_t i = 0; i < 32; ++i) {
#pragma GCC unroll 3
      for (size_t n = 0; n < 3; ++n) {
        const auto is_low = inverses[n] * x[i] < bounds[i];
        sum_lx[n] += hn::IfThenElse(is_low, low_lx[i], high_lx[i]);
        sum_ll[n] += hn::IfThenElse(is_low, low_ll[i], high_ll[i]);
      }
    }
#pragma GCC unroll 3
    for (size_t n = 0; n < 3; ++n) {
      const auto wins = hn::And(sum_ll[n] > floats(0), sum_lx[n] * sum_lx[n] > gain * sum_ll[n]);
      scale = hn::IfThenElse(wins, sum_lx[n] / sum_ll[n], scale);
      gain = hn::IfThenElse(wins, scale * sum_lx[n], gain);
    }
  }
  return hn::IfThenZeroElse(magnitude_of(extreme) < floats(kNegligible), scale);
}

// IQ4_XS stores eight scales as six-bit multiples of one F16. Its codes follow from those multiples
// before that F16 is rounded.
HWY_INLINE void round_and_put_iq4_scales(PerSubBlock& scales, BlockWriter& out) {
  const Floats step = hn::Neg(extreme_of(scales.first(8))) / floats(32);
  const Floats inverse = reciprocal_or_zero(step);
  Words high = words(0), low = words(0);
  for (int sub = 0; sub < 8; ++sub) {
    const Floats multiple = nearest_level(inverse * scales[sub], -32, 31);
    const Words code = nearest_byte(multiple + floats(32));
    high |= hn::ShiftLeftSame(hn::ShiftRight<4>(code), 2 * sub);
    low |= hn::ShiftLeftSame(code & words(15), 4 * sub);
    scales.set(sub, step * multiple);
  }
  out.put_half(step);
  out.put<uint16_t>(high);
  out.put<uint32_t>(low);
}

inline HWY_NOINLINE void encode_iq4_blocks(Dtype dtype, BlockTile& tile, BlockWriter& out) {
  if (!tile.has_importances) tile.weigh_by_squares();
  PerSubBlock scales;
  for (size_t sub = 0; sub < 8; ++sub)
    scales.set(sub, fit_iq4_scale(tile.x.sub_block(sub, 32), tile.weights.sub_block(sub, 32)));
  if (dtype == Dtype::IQ4_XS) round_and_put_iq4_scales(scales, out);
  TileCodes codes;
  for (size_t sub = 0; sub < 8; ++sub) {
    const ColumnSpan x = tile.x.sub_block(sub, 32);
    const Floats inverse = reciprocal_or_zero(scales[sub]);
    Iq4Codes chosen;
    chosen.choose([&](size_t i) GRAFTFS_INLINE { return inverse * x[i]; });
    codes.set(0, 32, [&](size_t i) GRAFTFS_INLINE { return chosen[i]; });
    if (dtype == Dtype::IQ4_NL) out.put_half(scales[sub]);
    codes.pack(0, 16, 0, 4, out);
  }
}

// The logarithm is rounded to F32 first, as in ggml. There an exponent under 0 wraps around.
HWY_INLINE uint8_t mxfp4_scale(float largest) {
  const float power = std::floor(static_cast<float>(std::log2(double{largest})));
  return static_cast<uint8_t>(std::max(power + 125, 0.0F));
}

// Halves round up, as in ggml. There every scale from 248 on becomes 448, which loses up to a bit.
HWY_INLINE uint8_t nvfp4_scale(float largest) {
  const float exact = largest / 6;
  if (exact < 0x1p-6F) return static_cast<uint8_t>(std::min(7.0F, exact * 512 + 0.5F));
  return static_cast<uint8_t>(((std::bit_cast<uint32_t>(exact) + (1U << 19)) >> 20) - (120U << 3));
}

// MXFP4 has sub-blocks of 32, and NVFP4 has four of 16 in a block.
inline HWY_NOINLINE void encode_fp4_blocks(Dtype dtype, BlockTile& tile, BlockWriter& out) {
  const bool is_mx = dtype == Dtype::MXFP4;
  const size_t size = is_mx ? 32 : 16, in_block = is_mx ? 1 : 4;
  TileCodes codes;
  for (size_t sub = 0; sub < kLaneValues / size; ++sub) {
    const ColumnSpan x = tile.x.sub_block(sub, size);
    Columns<1> scale;
    uint8_t stored[kLanes];
    scale.set(0, largest_of(x));
    if (!is_mx) out.expect_below(scale[0] / floats(6), 464);  // It would round past 448.
    for (size_t lane = 0; lane < kLanes; ++lane) {
      float& own = scale.values[lane];
      stored[lane] = is_mx ? mxfp4_scale(own) : nvfp4_scale(own);
      own = is_mx ? halved_mxfp4_scale(stored[lane]) : halved_nvfp4_scale(stored[lane]);
    }
    out.put<uint8_t>(load_unsigned<uint8_t>(reinterpret_cast<const std::byte*>(stored)));
    codes.set(sub % in_block * size, size, [&](size_t i) GRAFTFS_INLINE {
      const Floats magnitude = magnitude_of(x[i]);
      const Floats sign = hn::IfThenElseZero(x[i] < floats(0), floats(8));
      Floats code = floats(0), least = magnitude;
#pragma GCC unroll 7
      for (size_t other = 1; other < 8; ++other) {
        const Floats error = magnitude_of(floats(kFp4Levels[other]) * scale[0] - magnitude);
        code = hn::IfThenElse(error < least, floats(static_cast<float>(other)) + sign, code);
        least = hn::Min(least, error);
      }
      return nearest_byte(code);
    });
    for (size_t n = 0; (sub + 1) % in_block == 0 && n < in_block; ++n)
      codes.pack(n * size, size / 2, 0, 4, out);
  }
}

// This refuses a value that would not round to 448 or less, where ggml saturates.
inline HWY_NOINLINE void encode_fp8_values(Dtype /*dtype*/, BlockTile& tile, BlockWriter& out) {
  out.expect_below(largest_of(tile.x.first(kLaneValues)), std::nextafter(464.0F, 480.0F));
  TileCodes codes;
  codes.set(0, kLaneValues, [&](size_t i) GRAFTFS_INLINE { return e4m3_code(tile.x[i]); });
  codes.pack(0, kLaneValues, 0, 8, out);
}

}  // namespace graftfs::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
