// ggml's quantizers treat each run of 256 values alone, and in order. With one such run in each
// lane, the same operations in the same order give the same bytes on every target.

#if defined(GRAFTFS_KERNELS_SUB_BLOCKS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAFTFS_KERNELS_SUB_BLOCKS_INL_H
#undef GRAFTFS_KERNELS_SUB_BLOCKS_INL_H
#else
#define GRAFTFS_KERNELS_SUB_BLOCKS_INL_H
#endif

#include <array>

#include "codec/kernels/floats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graftfs::HWY_NAMESPACE {

// The values that one lane has of a tile: a block of a K-quant, or several smaller blocks.
inline constexpr size_t kLaneValues = 256;

// A vector for each of `size` places, which are a multiple of four.
struct ColumnSpan {
  HWY_INLINE Floats operator[](size_t i) const { return load_aligned(values + i * kLanes); }

  HWY_INLINE ColumnSpan sub_block(size_t index, size_t sub_size) const {
    return {values + index * sub_size * kLanes, sub_size};
  }

  const float* values;
  size_t size;
};

template <size_t kSize>
struct Columns {
  HWY_INLINE Floats operator[](size_t i) const { return load_aligned(values + i * kLanes); }
  HWY_INLINE void set(size_t i, Floats lanes) { store_aligned(lanes, values + i * kLanes); }

  HWY_INLINE ColumnSpan first(size_t size) const { return {values, size}; }
  HWY_INLINE ColumnSpan sub_block(size_t index, size_t size) const {
    return first(kSize).sub_block(index, size);
  }

  HWY_ALIGN float values[kSize * kLanes];
};

// A number for each sub-block of 16 or 32 values.
using PerSubBlock = Columns<kLaneValues / 16>;

struct BlockTile {
  Columns<kLaneValues> x;
  // What each value's error counts for. Without importances, it is for the encoder to fill.
  Columns<kLaneValues> weights;
  bool has_importances;

  HWY_INLINE void weigh_by_squares() {
    for (size_t i = 0; i < kLaneValues; ++i) weights.set(i, x[i] * x[i]);
  }
};

struct ValueRange {
  Floats least, most;
};

// Either zero may stand for the other here.
inline HWY_NOINLINE ValueRange range_of(ColumnSpan x) {
  Floats least = x[0], most = x[0];
  for (size_t i = 0; i < x.size; i += 4) {
    least = hn::Min(least, hn::Min(hn::Min(x[i], x[i + 1]), hn::Min(x[i + 2], x[i + 3])));
    most = hn::Max(most, hn::Max(hn::Max(x[i], x[i + 1]), hn::Max(x[i + 2], x[i + 3])));
  }
  return {least, most};
}

HWY_INLINE Floats largest_of(ColumnSpan x) {
  const ValueRange range = range_of(x);
  return hn::Max(magnitude_of(range.least), magnitude_of(range.most));
}

// The first of the values that have this magnitude, with its sign.
inline HWY_NOINLINE Floats first_of_magnitude(ColumnSpan x, Floats magnitude) {
  Floats found = floats(0);
  for (size_t i = x.size; i-- > 0;)
    found = hn::IfThenElse(magnitude_of(x[i]) == magnitude, x[i], found);
  return found;
}

// The same as range_of, but a least value of zero is the first zero, whose sign a block may store.
HWY_INLINE ValueRange signed_range_of(ColumnSpan x) {
  const ValueRange range = range_of(x);
  const auto is_zero = range.least == floats(0);
  if (hn::AllFalse(FloatTag(), is_zero)) return range;
  return {hn::IfThenElse(is_zero, first_of_magnitude(x, floats(0)), range.least), range.most};
}

// The first of the values with the largest magnitude, with its sign. A zero is positive.
HWY_INLINE Floats extreme_of(ColumnSpan x) {
  const ValueRange range = range_of(x);
  const Floats below = hn::Neg(range.least);
  if (hn::AllFalse(FloatTag(), range.most == below))
    return hn::IfThenElse(range.most > below, range.most, range.least);
  return first_of_magnitude(x, hn::Max(range.most, below)) + floats(0);
}

HWY_INLINE Floats sum_of(ColumnSpan x) {
  Floats sum = floats(0);
  for (size_t i = 0; i < x.size; ++i) sum += x[i];
  return sum;
}

HWY_INLINE Floats sum_of_squares(ColumnSpan x, Floats sum) {
  for (size_t i = 0; i < x.size; ++i) sum += x[i] * x[i];
  return sum;
}

HWY_INLINE Floats reciprocal_or_zero(Floats values) {
  return hn::IfThenZeroElse(values == floats(0), floats(1) / values);
}

// Adding this leaves the nearest integer in the low bits.
inline constexpr float kRounder = 0x1.8p23F;

// The low byte of the nearest integer. Highway's conversion also saturates, which takes longer.
HWY_INLINE Words nearest_byte(Floats values) {
  return bits_of(values + floats(kRounder)) & words(0xFF);
}

HWY_INLINE Words truncated_byte(Floats values) { return nearest_byte(hn::Trunc(values)); }

// Where each lane's bytes start.
using LaneStarts = std::array<const std::byte*, kLanes>;

#if HWY_TARGET != HWY_SCALAR

// Transposes the square that four vectors have in each 128 bits, and gives each row to `take`.
HWY_INLINE void transpose_fours(Words a, Words b, Words c, Words d, const auto& take) {
  const WordTag tag;
  const Words low_ac = hn::InterleaveLower(tag, a, c), low_bd = hn::InterleaveLower(tag, b, d);
  const Words high_ac = hn::InterleaveUpper(tag, a, c), high_bd = hn::InterleaveUpper(tag, b, d);
  take(0, hn::InterleaveLower(tag, low_ac, low_bd));
  take(1, hn::InterleaveUpper(tag, low_ac, low_bd));
  take(2, hn::InterleaveLower(tag, high_ac, high_bd));
  take(3, hn::InterleaveUpper(tag, high_ac, high_bd));
}

// Four words from every fourth of the starts.
template <typename Tag>
HWY_INLINE hn::Vec<Tag> load_fours(Tag tag, const std::byte* const* starts, size_t offset) {
  if constexpr (hn::MaxLanes(Tag()) == 4) {
    return hn::LoadU(tag, reinterpret_cast<const uint32_t*>(*starts + offset));
  } else {
    const hn::Half<Tag> half;
    return hn::Combine(tag, load_fours(half, starts + hn::MaxLanes(half), offset),
                       load_fours(half, starts, offset));
  }
}

#endif

// Calls `take(i, words)` with each of the four words that every lane has at `offset`.
HWY_INLINE void load_across(const LaneStarts& starts, size_t offset, const auto& take) {
#if HWY_TARGET == HWY_SCALAR
  for (size_t i = 0; i < 4; ++i) take(i, bits_of(load<Dtype::F32>(starts[0] + offset + 4 * i)));
#else
  const WordTag tag;
  transpose_fours(load_fours(tag, &starts[0], offset), load_fours(tag, &starts[1], offset),
                  load_fours(tag, &starts[2], offset), load_fours(tag, &starts[3], offset), take);
#endif
}

// Widens `count` values of each lane, a multiple of eight, to a vector for each place. Returns the
// largest magnitude, which is not finite if any value is not.
inline HWY_NOINLINE float load_columns(Dtype dtype, LaneStarts starts, size_t count, float* out) {
  return with_plain_float(dtype, [&]<Dtype T>(DtypeTag<T>) HWY_ATTR {
    Peak peak;
    const auto put = [&](Floats values) GRAFTFS_INLINE {
      peak.add(values);
      store_aligned(values, out);
      out += kLanes;
    };
    for (size_t offset = 0; offset < count * kWidth<T>; offset += 16) {
      load_across(starts, offset, [&](size_t /*i*/, Words word) GRAFTFS_INLINE {
        if constexpr (T == Dtype::F32) {
          put(from_bits(word));
        } else if constexpr (T == Dtype::BF16) {
          put(from_bits(hn::ShiftLeft<16>(word)));
          put(from_bits(word & words(0xFFFF0000)));
        } else {
          for (const Words half : {word, hn::ShiftRight<16>(word)}) {
            std::byte bytes[2 * kLanes];
            store_unsigned<uint16_t>(half, bytes);
            put(load_f16(bytes));
          }
        }
      });
    }
    return peak.value();
  });
}

// Appends to the bytes of every lane at once.
class BlockWriter {
 public:
  BlockWriter(std::byte* start, size_t lane_bytes) : next_(start), lane_bytes_(lane_bytes) {}

  // Whether every number was small enough for its format.
  bool all_fit() const { return all_fit_; }

  HWY_INLINE void expect_below(Floats numbers, float limit) {
    all_fit_ &= hn::AllTrue(FloatTag(), magnitude_of(numbers) < floats(limit));
  }

  // The low bits of each lane.
  template <typename Number>
  HWY_NOINLINE void put(Words numbers) {
    HWY_ALIGN uint32_t lanes[kLanes];
    hn::Store(numbers, WordTag(), lanes);
    scatter(sizeof(Number), [&](size_t lane) GRAFTFS_INLINE { return lanes + lane; });
  }

  HWY_NOINLINE void put_half(Floats numbers) {
    expect_below(numbers, 65520);  // The least that rounds to infinity.
    std::byte lanes[2 * kLanes];
    store<Dtype::F16>(numbers, lanes);
    scatter(2, [&](size_t lane) GRAFTFS_INLINE { return lanes + 2 * lane; });
  }

  HWY_NOINLINE void put_words(const uint32_t (*rows)[kLanes], size_t count) {
    const auto word = [&](size_t i) GRAFTFS_INLINE { return hn::Load(WordTag(), rows[i]); };
    size_t i = 0;
#if HWY_TARGET != HWY_SCALAR
    for (; i + 4 <= count; i += 4) {
      HWY_ALIGN uint32_t fours[4][kLanes];
      transpose_fours(word(i), word(i + 1), word(i + 2), word(i + 3),
                      [&](size_t n, Words four)
                          GRAFTFS_INLINE { hn::Store(four, WordTag(), fours[n]); });
      scatter(16, [&](size_t lane) GRAFTFS_INLINE { return fours[lane % 4] + lane / 4 * 4; });
    }
#endif
    for (; i < count; ++i) put<uint32_t>(word(i));
  }

 private:
  HWY_INLINE void scatter(size_t size, const auto& bytes_of) {
    std::byte* to = next_;
    const size_t stride = lane_bytes_;
#pragma GCC unroll 16
    for (size_t lane = 0; lane < kLanes; ++lane, to += stride)
      std::memcpy(to, bytes_of(lane), size);
    next_ += size;
  }

  std::byte* next_;
  size_t lane_bytes_;
  bool all_fit_ = true;
};

// Codes, a byte each. Formats are packed from these a word at a time.
class TileCodes {
 public:
  // `code_of(i)` gives the codes at place `first` + i, in its low bytes.
  HWY_INLINE void set(size_t first, size_t count, const auto& code_of) {
    // Each word is stored four times, and the last time whole. Four copies of `code_of` in one loop
    // would take an instrumented build minutes to compile.
    Words four = words(0);
    for (size_t i = 0; i < count; ++i) {
      four = hn::ShiftRight<8>(four) | hn::ShiftLeft<24>(code_of(i));
      hn::Store(four, WordTag(), fours_[(first + i) / 4]);
    }
  }

  // Makes the first `count` codes of some lanes zero.
  HWY_INLINE void clear(size_t count, hn::Mask<WordTag> lanes) {
    for (size_t i = 0; i < count / 4; ++i)
      hn::Store(hn::IfThenZeroElse(lanes, hn::Load(WordTag(), fours_[i])), WordTag(), fours_[i]);
  }

  // `count` bits of each of the four codes from `place` on.
  HWY_INLINE Words bits(size_t place, int shift, int count) const {
    return hn::ShiftRightSame(hn::Load(WordTag(), fours_[place / 4]), shift) &
           words(0x01010101U * ((1U << count) - 1));
  }

  // Writes `size` bytes, at most 64 unless they are whole codes. Byte j has `count` bits, from bit
  // `shift` on, of code `first` + j, and above them those of each code that is `size` places
  // further on.
  HWY_INLINE void pack(size_t first, size_t size, int shift, int count, BlockWriter& out) const {
    if (count == 8) return out.put_words(fours_ + first / 4, size / 4);
    HWY_ALIGN uint32_t packed[16][kLanes];
    for (size_t word = 0; word < size / 4; ++word) {
      Words all = words(0);
      for (int field = 0; field < 8 / count; ++field)
        all |=
            hn::ShiftLeftSame(bits(first + field * size + 4 * word, shift, count), field * count);
      hn::Store(all, WordTag(), packed[word]);
    }
    out.put_words(packed, size / 4);
  }

 private:
  HWY_ALIGN uint32_t fours_[kLaneValues / 4][kLanes];
};

}  // namespace graftfs::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
