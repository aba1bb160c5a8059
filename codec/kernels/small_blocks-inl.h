// Q8_0, Q4_0, Q5_0 and Q5_1, whose blocks are single sub-blocks of 32 values.

#if defined(GRAFTFS_KERNELS_SMALL_BLOCKS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAFTFS_KERNELS_SMALL_BLOCKS_INL_H
#undef GRAFTFS_KERNELS_SMALL_BLOCKS_INL_H
#else
#define GRAFTFS_KERNELS_SMALL_BLOCKS_INL_H
#endif

#include <limits>

#include "codec/kernels/sub_blocks-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graftfs::HWY_NAMESPACE {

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

}  // namespace graftfs::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
