// Encodes ggml's block types, a tile at a time.

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "codec/ggml.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/kernels/ggml_blocks.cpp"
#include <hwy/foreach_target.h>

#include "codec/kernels/scale_search-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graftfs::HWY_NAMESPACE {

// Q8_0, Q4_0, Q5_0 and Q5_1, whose blocks are single sub-blocks of 32 values.

struct SmallBlocks {
  TileCodes<32> codes;
  HalfScales scales, minima;

  // `code_of(value, inverse)` gives a code from the scale's reciprocal.
  HWY_INLINE void set(size_t first, const Columns<32>& x, Floats scale, const auto& code_of) {
    scales.set(first, scale);
    const Floats inverse = hn::IfThenZeroElse(scale == floats(0), floats(1) / scale);
    // Where the reciprocal overflows, ggml's conversions give 0 on x86.
    const auto overflows = magnitude_of(inverse) == floats(std::numeric_limits<float>::infinity());
    const Words kept = hn::IfThenZeroElse(hn::RebindMask(WordTag(), overflows), words(0xFF));
    const Floats finite = hn::IfThenZeroElse(overflows, inverse);
    codes.set(first, [&](size_t i) GRAFTFS_INLINE { return code_of(x[i], finite) & kept; });
  }

  HWY_INLINE void put_fifth_bits(size_t block, BlockWriter& out) const {
    uint32_t all = 0;
    // The product gathers the lowest bit of each byte in its top four.
    for (size_t word = 0; word < 8; ++word)
      all |= codes.bits(block, word, 4, 1) * 0x10204080U >> 28 << 4 * word;
    out.put(all);
  }

  HWY_INLINE void put_nibbles(size_t block, BlockWriter& out) const {
    for (size_t word = 0; word < 4; ++word)
      out.put(codes.bits(block, word, 0, 4) | codes.bits(block, word + 4, 0, 4) << 4);
  }
};

HWY_INLINE void fit_q8_0(size_t first, const Columns<32>& x, SmallBlocks& blocks) {
  blocks.set(first, x, magnitude_of(x.extreme()) / floats(127),
             [](Floats value, Floats inverse) GRAFTFS_INLINE {
               // Just under a half, so that the sum rounds up only from a half on.
               const Floats scaled = value * inverse;
               return truncated(scaled + hn::CopySignToAbs(floats(0x1.fffffep-2F), scaled));
             });
}

// The extreme value gets code 0, and zero the code `middle`.
HWY_INLINE void fit_around_zero(size_t first, const Columns<32>& x, float middle,
                                SmallBlocks& blocks) {
  blocks.set(
      first, x, x.extreme() / floats(-middle), [=](Floats value, Floats inverse) GRAFTFS_INLINE {
        return truncated(hn::Min(value * inverse + floats(middle + 0.5F), floats(2 * middle - 1)));
      });
}

HWY_INLINE void fit_q5_1(size_t first, const Columns<32>& x, SmallBlocks& blocks) {
  Floats least = x[0], most = x[0];
  for (size_t i = 1; i < 32; ++i) {
    // Min and Max might take the other of two zeros, whose sign is stored.
    least = hn::IfThenElse(x[i] < least, x[i], least);
    most = hn::IfThenElse(x[i] > most, x[i], most);
  }
  blocks.minima.set(first, least);
  blocks.set(first, x, (most - least) / floats(31),
             [&](Floats value, Floats inverse)
                 GRAFTFS_INLINE { return truncated((value - least) * inverse + floats(0.5F)); });
}

inline HWY_NOINLINE void encode_small_blocks(Dtype dtype, const float* values, BlockWriter out) {
  SmallBlocks blocks;
  for (size_t first = 0; first < kSubBlocks; first += kLanes) {
    Columns<32> x;
    x.transpose_from(values + 32 * first);
    if (dtype == Dtype::Q8_0)
      fit_q8_0(first, x, blocks);
    else if (dtype == Dtype::Q5_1)
      fit_q5_1(first, x, blocks);
    else
      fit_around_zero(first, x, dtype == Dtype::Q4_0 ? 8 : 16, blocks);
  }
  for (size_t block = 0; block < kSubBlocks; ++block) {
    out.put(blocks.scales.bits[block]);
    if (dtype == Dtype::Q8_0) {
      for (const auto& four : blocks.codes.fours) out.put(four[block]);
      continue;
    }
    if (dtype == Dtype::Q5_1) out.put(blocks.minima.bits[block]);
    if (dtype != Dtype::Q4_0) blocks.put_fifth_bits(block, out);
    blocks.put_nibbles(block, out);
  }
}

// Q4_K, Q5_K and Q6_K, whose blocks of 256 values store each sub-block's scale in a few bits. Codes
// follow from those rounded scales, except that a scale of zero keeps the codes of the search.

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

// Rounds eight numbers to six-bit multiples of one F16.
struct SixBitScales {
  HWY_INLINE void round(float* numbers) {
    float largest = 0;
    for (size_t i = 0; i < 8; ++i) largest = std::max(largest, numbers[i]);
    const float inverse = largest > 0 ? 63 / largest : 0;
    step = nearest_half(largest / 63);
    for (size_t i = 0; i < 8; ++i) {
      // A negative number wraps around, as it does in ggml.
      const uint32_t multiple = std::min(63, nearest_integer(inverse * numbers[i]) & 0xFF);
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
    out.put(std::array{scale.step.bits, minimum.step.bits});
    out.put(std::array{scale.first_word(), minimum.first_word(),
                       scale.late_nibbles() | minimum.late_nibbles() << 4});
    put_offset_codes(codes, 8 * block, dtype == Dtype::Q5_K, out);
  }
}

// Rounds sixteen numbers to signed-byte multiples of one F16.
struct ByteMultiples {
  HWY_INLINE void round(float* numbers) {
    float extreme = 0;
    for (size_t i = 0; i < 16; ++i)
      if (std::abs(numbers[i]) > std::abs(extreme)) extreme = numbers[i];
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
    out.put(stored[block].step.bits);
  }
}

namespace {

constexpr size_t kMostTileValues = 32 * kSubBlocks;

auto tile_encoder(Dtype dtype) {
  switch (dtype) {
    case Dtype::Q8_0:
    case Dtype::Q4_0:
    case Dtype::Q5_0:
    case Dtype::Q5_1:
      return encode_small_blocks;
    case Dtype::Q4_K:
    case Dtype::Q5_K:
      return encode_offset_blocks;
    case Dtype::Q6_K:
      return encode_q6_k_blocks;
    default:
      fail("graftfs cannot encode {}", dtype_name(dtype));
  }
}

// False if a value is not finite, or so large that no F16 could scale it. Sums stay finite then.
bool load_tile(Dtype dtype, ConstBytes in, float* values) {
  constexpr float kLargestScalable = 0x1p30F;
  return with_plain_float(dtype, [&]<Dtype T>(DtypeTag<T>) HWY_ATTR {
    Peak peak;
    for (size_t i = 0; i < in.size() / kWidth<T>; i += kLanes) {
      const Floats lanes = load<T>(&in[i * kWidth<T>]);
      peak.add(lanes);
      store_aligned(lanes, values + i);
    }
    return peak.value() < kLargestScalable;
  });
}

bool blocks_kernel(Dtype from, ConstBytes in, Dtype to, Bytes out) {
  const auto encode = tile_encoder(to);
  const size_t tile = to == Dtype::Q6_K ? kMostTileValues / 2 : kMostTileValues;
  const size_t in_bytes = tile * dtype_width(from),
               out_bytes = tile / dtype_block(to) * dtype_width(to);
  // A short last tile encodes what the one before has left here, and drops it.
  HWY_ALIGN float values[kMostTileValues] = {};
  std::byte spare[2 * kMostTileValues];
  for (size_t done = 0; done * in_bytes < in.size(); ++done) {
    const ConstBytes rest = in.subspan(done * in_bytes);
    const Bytes place = out.subspan(done * out_bytes);
    if (!load_tile(from, rest.first(std::min(in_bytes, rest.size())), values)) return false;
    const bool is_short = place.size() < out_bytes;
    encode(to, values, BlockWriter(is_short ? spare : place.data()));
    if (is_short) std::memcpy(place.data(), spare, place.size());
  }
  return !find_bad_scale(to, 0, out);
}

}  // namespace
}  // namespace graftfs::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graftfs {

HWY_EXPORT(blocks_kernel);

bool encode_blocks(Dtype from, ConstBytes in, Dtype to, Bytes out) {
  if (in.size() % (size_t{dtype_block(to)} * dtype_width(from)) != 0 ||
      in.size() / dtype_width(from) / dtype_block(to) * dtype_width(to) != out.size())
    fail("{} bytes of {} do not make {} of {}", in.size(), dtype_name(from), out.size(),
         dtype_name(to));
  return HWY_DYNAMIC_DISPATCH(blocks_kernel)(from, in, to, out);
}

}  // namespace graftfs
#endif
