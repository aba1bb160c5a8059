// ggml's quantizers treat each sub-block of 16 or 32 values alone, and in order. With one sub-block
// in each lane, the same operations in the same order give the same bytes on every target.

#if defined(GRAFTFS_KERNELS_SUB_BLOCKS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAFTFS_KERNELS_SUB_BLOCKS_INL_H
#undef GRAFTFS_KERNELS_SUB_BLOCKS_INL_H
#else
#define GRAFTFS_KERNELS_SUB_BLOCKS_INL_H
#endif

#include <cmath>

#include "codec/kernels/floats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graftfs::HWY_NAMESPACE {

// Sub-blocks in a tile, which is a whole number of vectors and of blocks.
inline constexpr size_t kSubBlocks = 32;
static_assert(kSubBlocks % kLanes == 0);
inline constexpr size_t kVectors = kSubBlocks / kLanes;

// A number for each sub-block of a tile.
struct PerSubBlock {
  HWY_INLINE Floats at(size_t first) const { return load_aligned(values + first); }
  HWY_INLINE void set(size_t first, Floats lanes) { store_aligned(lanes, values + first); }

  HWY_ALIGN float values[kSubBlocks];
};

// kLanes sub-blocks, as a vector for each place in a sub-block.
template <size_t kSize>
struct Columns {
  HWY_INLINE Floats operator[](size_t i) const { return load_aligned(values + i * kLanes); }
  HWY_INLINE void set(size_t i, Floats lanes) { store_aligned(lanes, values + i * kLanes); }

  // Each parting of even from odd places moves one bit of an element's place to the top.
  HWY_INLINE void transpose_from(const float* rows) {
#if HWY_TARGET == HWY_SCALAR
    std::memcpy(values, rows, sizeof values);
#else
    Columns other;
    for (int left = std::countr_zero(kSize); left > 0; --left) {
      Columns& to = left % 2 == 1 ? *this : other;
#pragma GCC unroll 16
      for (size_t i = 0; i < kSize / 2; ++i) {
        const Floats low = load_aligned(rows + 2 * i * kLanes);
        const Floats high = load_aligned(rows + (2 * i + 1) * kLanes);
        to.set(i, hn::ConcatEven(FloatTag(), high, low));
        to.set(kSize / 2 + i, hn::ConcatOdd(FloatTag(), high, low));
      }
      rows = to.values;
    }
#endif
  }

  // The first of the values with the largest magnitude, with its sign.
  HWY_INLINE Floats extreme() const {
    Floats found = floats(0);
    for (size_t i = 0; i < kSize; ++i)
      found = hn::IfThenElse(magnitude_of((*this)[i]) > magnitude_of(found), (*this)[i], found);
    return found;
  }

  HWY_ALIGN float values[kSize * kLanes];
};

// A tile's codes, a byte each. Formats are packed from these a word at a time.
template <size_t kSize>
struct TileCodes {
  // `code_of(i)` gives the codes at one place, each below 256.
  HWY_INLINE void set(size_t first, const auto& code_of) {
    for (size_t i = 0; i < kSize; i += 4) {
      hn::Store(code_of(i) | hn::ShiftLeft<8>(code_of(i + 1)) | hn::ShiftLeft<16>(code_of(i + 2)) |
                    hn::ShiftLeft<24>(code_of(i + 3)),
                WordTag(), &fours[i / 4][first]);
    }
  }

  // `count` bits of each of the four codes in one word of a sub-block.
  HWY_INLINE uint32_t bits(size_t sub_block, size_t word, unsigned shift, unsigned count) const {
    return fours[word][sub_block] >> shift & 0x01010101U * ((1U << count) - 1);
  }

  HWY_ALIGN uint32_t fours[kSize / 4][kSubBlocks];
};

class BlockWriter {
 public:
  explicit BlockWriter(std::byte* start) : next_(start) {}

  template <typename Number>
  HWY_INLINE void put(Number number) {
    std::memcpy(next_, &number, sizeof number);
    next_ += sizeof number;
  }

 private:
  std::byte* next_;
};

// A tile's scales as F16.
struct HalfScales {
  HWY_INLINE void set(size_t first, Floats lanes) {
    store<Dtype::F16>(lanes, reinterpret_cast<std::byte*>(bits + first));
  }

  uint16_t bits[kSubBlocks];
};

struct Half {
  float value = 0;
  uint16_t bits = 0;
};

HWY_INLINE Half nearest_half(float exact) {
  Half half{hn::GetLane(round_to<Dtype::F16>(floats(exact)))};
  store<Dtype::F16>(floats(exact), reinterpret_cast<std::byte*>(&half.bits), 1);
  return half;
}

// The first of the numbers with the largest magnitude, with its sign.
HWY_INLINE float extreme_of(const float* numbers, size_t count) {
  float extreme = 0;
  for (size_t i = 0; i < count; ++i)
    if (std::abs(numbers[i]) > std::abs(extreme)) extreme = numbers[i];
  return extreme;
}

// Byte j holds the low bits of code j, and of the code half a sub-block on.
template <size_t kSize>
HWY_INLINE void put_nibbles(const TileCodes<kSize>& codes, size_t sub_block, BlockWriter& out) {
  for (size_t word = 0; word < kSize / 8; ++word)
    out.put(codes.bits(sub_block, word, 0, 4) | codes.bits(sub_block, word + kSize / 8, 0, 4) << 4);
}

HWY_INLINE Words truncated(Floats values) {
  return hn::BitCast(WordTag(), hn::ConvertTo(IntTag(), values));
}

}  // namespace graftfs::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
