// Encodes ggml's block types, a tile at a time.

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "codec/arithmetic.h"
#include "codec/ggml.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/kernels/ggml_blocks.cpp"
#include <hwy/foreach_target.h>

#include "codec/kernels/k_blocks-inl.h"
#include "codec/kernels/table_blocks-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graftfs::HWY_NAMESPACE {

// Q8_0, Q4_0, Q4_1, Q5_0 and Q5_1, whose blocks are single sub-blocks of 32 values.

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

HWY_INLINE void fit_from_least(size_t first, const Columns<32>& x, float top, SmallBlocks& blocks) {
  Floats least = x[0], most = x[0];
  for (size_t i = 1; i < 32; ++i) {
    // Min and Max might take the other of two zeros, whose sign is stored.
    least = hn::IfThenElse(x[i] < least, x[i], least);
    most = hn::IfThenElse(x[i] > most, x[i], most);
  }
  blocks.minima.set(first, least);
  blocks.set(first, x, (most - least) / floats(top),
             [&](Floats value, Floats inverse)
                 GRAFTFS_INLINE { return truncated((value - least) * inverse + floats(0.5F)); });
}

inline HWY_NOINLINE void encode_small_blocks(Dtype dtype, const float* values, BlockWriter out) {
  const bool has_minimum = dtype == Dtype::Q4_1 || dtype == Dtype::Q5_1;
  const bool has_fifth = dtype == Dtype::Q5_0 || dtype == Dtype::Q5_1;
  SmallBlocks blocks;
  for (size_t first = 0; first < kSubBlocks; first += kLanes) {
    Columns<32> x;
    x.transpose_from(values + 32 * first);
    if (dtype == Dtype::Q8_0)
      fit_q8_0(first, x, blocks);
    else if (has_minimum)
      fit_from_least(first, x, has_fifth ? 31 : 15, blocks);
    else
      fit_around_zero(first, x, has_fifth ? 16 : 8, blocks);
  }
  for (size_t block = 0; block < kSubBlocks; ++block) {
    out.put(blocks.scales.bits[block]);
    if (dtype == Dtype::Q8_0) {
      for (const auto& four : blocks.codes.fours) out.put(four[block]);
      continue;
    }
    if (has_minimum) out.put(blocks.minima.bits[block]);
    if (has_fifth) blocks.put_fifth_bits(block, out);
    put_nibbles(blocks.codes, block, out);
  }
}

namespace {

constexpr size_t kMostTileValues = 32 * kSubBlocks;

struct TileEncoder {
  Dtype dtype;
  size_t sub_block;
  void (*encode)(Dtype dtype, const float* values, BlockWriter out);
};

constexpr TileEncoder kTileEncoders[] = {
    {Dtype::Q8_0, 32, encode_small_blocks},    {Dtype::Q4_0, 32, encode_small_blocks},
    {Dtype::Q4_1, 32, encode_small_blocks},    {Dtype::Q5_0, 32, encode_small_blocks},
    {Dtype::Q5_1, 32, encode_small_blocks},    {Dtype::Q2_K, 16, encode_q2_k_blocks},
    {Dtype::Q3_K, 16, encode_q3_k_blocks},     {Dtype::Q4_K, 32, encode_offset_blocks},
    {Dtype::Q5_K, 32, encode_offset_blocks},   {Dtype::Q6_K, 16, encode_q6_k_blocks},
    {Dtype::IQ4_NL, 32, encode_iq4_blocks},    {Dtype::IQ4_XS, 32, encode_iq4_blocks},
    {Dtype::MXFP4, 32, encode_fp4_blocks<32>}, {Dtype::NVFP4, 16, encode_fp4_blocks<16>},
    {Dtype::F8_E4M3, 32, encode_fp8_values}};

const TileEncoder* find_tile_encoder(Dtype dtype) {
  const auto* found = std::ranges::find(kTileEncoders, dtype, &TileEncoder::dtype);
  return found != std::end(kTileEncoders) ? found : nullptr;
}

bool has_tile_encoder(Dtype dtype) { return find_tile_encoder(dtype) != nullptr; }

// False if a value is not finite, or so large that no F16 could scale it. Sums stay finite then.
bool load_tile(Dtype dtype, ConstBytes in, float* values) {
  constexpr float kLargestScalable = 0x1p30F;
  return with_plain_float(dtype, [&]<Dtype T>(DtypeTag<T>) HWY_ATTR {
    Peak peak;
    for_each_vector(in.size() / kWidth<T>, [&](size_t i, size_t count) GRAFTFS_INLINE {
      const Floats lanes = load<T>(&in[i * kWidth<T>], count);
      peak.add(lanes);
      store_aligned(lanes, values + i);
    });
    return peak.value() < kLargestScalable;
  });
}

bool blocks_kernel(Dtype from, ConstBytes in, Dtype to, Bytes out) {
  const TileEncoder& encoder = *find_tile_encoder(to);
  const size_t tile = encoder.sub_block * kSubBlocks;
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
    encoder.encode(to, values, BlockWriter(is_short ? spare : place.data()));
    if (is_short) std::memcpy(place.data(), spare, place.size());
  }
  return !find_bad_scale(to, 0, out) && all_finite(to, out);
}

}  // namespace
}  // namespace graftfs::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graftfs {

HWY_EXPORT(blocks_kernel);
HWY_EXPORT(has_tile_encoder);

bool can_encode_blocks(Dtype dtype) { return HWY_DYNAMIC_DISPATCH(has_tile_encoder)(dtype); }

bool encode_blocks(Dtype from, ConstBytes in, Dtype to, Bytes out) {
  if (!can_encode_blocks(to) || in.size() % (size_t{dtype_block(to)} * dtype_width(from)) != 0 ||
      in.size() / dtype_width(from) / dtype_block(to) * dtype_width(to) != out.size())
    fail("{} bytes of {} do not make {} of {}", in.size(), dtype_name(from), out.size(),
         dtype_name(to));
  return HWY_DYNAMIC_DISPATCH(blocks_kernel)(from, in, to, out);
}

}  // namespace graftfs
#endif
