// The codes of quantized weights, one in each lane or byte: FP8, FP4, integers, and bit streams.

#if defined(GRAFTFS_KERNELS_CODES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAFTFS_KERNELS_CODES_INL_H
#undef GRAFTFS_KERNELS_CODES_INL_H
#else
#define GRAFTFS_KERNELS_CODES_INL_H
#endif

#include <algorithm>
#include <cstring>

#include "codec/kernels/floats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graftfs::HWY_NAMESPACE {

// Elements worked on at a time, so that the stages of a kernel meet in the L1 cache.
inline constexpr size_t kTileCodes = 4096;

// A byte for each code of a tile, and slack for the last vector to run into.
struct alignas(64) CodeTile {
  std::byte bytes[kTileCodes + 128] = {};
};

// The encoders below round ties to even and saturate. Only the low byte of a lane is the code.

HWY_INLINE Words e4m3_code(Floats values) {
  const Words code = small_float_code<3, 7>(hn::Min(magnitude_of(values), floats(448)));
  return code | hn::ShiftRight<24>(bits_of(values) & words(kSignBit));
}

// The sign is set for values under `negative_below`: -0 has none.
HWY_INLINE Words e2m1_code(Floats values, float negative_below = 0) {
  const Words code = small_float_code<1, 1>(hn::Min(magnitude_of(values), floats(6)));
  return code | bits_of(hn::IfThenElseZero(values < floats(negative_below), from_bits(words(8))));
}

// The nearest integer plus an even `offset`. Does not saturate.
HWY_INLINE Words integer_code(Floats values, float offset = 0) {
  // The last place of a sum of this size is worth 1.
  return bits_of(values + floats(0x1.8p23F + offset));
}

// The NaN codes come out as 480: see has_e4m3_nan.
HWY_INLINE Floats e4m3_value(Words code) {
  const Words size = code & words(0x7F);
  return from_bits(bits_of(small_float_value<3, 7>(size)) | hn::ShiftLeft<24>(code ^ size));
}

HWY_INLINE Floats e2m1_value(Words code) {
  const Words size = code & words(7);
  return from_bits(bits_of(small_float_value<1, 1>(size)) | hn::ShiftLeft<28>(code ^ size));
}

HWY_INLINE Floats integer_value(Words code) {
  return hn::ConvertTo(FloatTag(), hn::BitCast(IntTag(), code));
}

// `table` has sixteen values. Shuffles are several times quicker than a gather.
HWY_INLINE Floats table_value(const float* table, Words code) {
  const auto lanes = hn::IndicesFromVec(FloatTag(), code & words(kLanes - 1));
  Floats value = hn::TableLookupLanes(hn::LoadU(FloatTag(), table), lanes);
#pragma GCC unroll 4
  for (size_t first = kLanes; first < 16; first += kLanes) {
    const auto is_here =
        hn::BitCast(IntTag(), code) > hn::Set(IntTag(), static_cast<int>(first) - 1);
    value =
        hn::IfThenElse(hn::RebindMask(FloatTag(), is_here),
                       hn::TableLookupLanes(hn::LoadU(FloatTag(), table + first), lanes), value);
  }
  return value;
}

inline bool has_e4m3_nan(ConstBytes codes) {
  const hn::ScalableTag<uint8_t> tag;
  const auto* bytes = reinterpret_cast<const uint8_t*>(codes.data());
  auto largest = hn::Zero(tag);
  size_t i = 0;
  for (; i + hn::Lanes(tag) <= codes.size(); i += hn::Lanes(tag))
    largest = hn::Max(largest, hn::LoadU(tag, bytes + i) | hn::Set(tag, 0x80));
  return !hn::AllFalse(tag, largest == hn::Set(tag, 0xFF)) ||
         std::any_of(bytes + i, bytes + codes.size(),
                     [](uint8_t code) { return code % 128 == 127; });
}

// Stores the first `count` codes, from 1 to kLanes, as bytes.
HWY_INLINE void store_codes(Words codes, std::byte* to, size_t count) {
  if (HWY_LIKELY(count >= kLanes)) return store_unsigned<uint8_t>(codes, to);
  std::byte padded[kLanes];
  store_unsigned<uint8_t>(codes, padded);
  std::memcpy(to, padded, count);
}

// Eight codes in a 64-bit lane are packed by closing the gaps within pairs of bytes, then within
// pairs of those pairs, and so on. This is one such round, on fields of `kField` bits.
template <int kField>
class FieldPairs {
 public:
  using Tag = hn::ScalableTag<uint64_t>;
  using Vector = hn::Vec<Tag>;

  explicit FieldPairs(unsigned code_bits)
      : used_(static_cast<int>(code_bits) * kField / 8),
        low_(hn::Set(Tag(), kEachPair * ((uint64_t{1} << used_) - 1))) {}

  HWY_INLINE Vector join(Vector fields) const {
    return (fields & low_) | hn::ShiftRightSame(hn::AndNot(low_, fields), kField - used_);
  }

  HWY_INLINE Vector split(Vector fields) const {
    return (fields & low_) | hn::ShiftLeft<kField>(hn::ShiftRightSame(fields, used_) & low_);
  }

 private:
  // The lowest bit of each pair.
  static constexpr uint64_t kEachPair = ~uint64_t{0} / (~uint64_t{0} >> (64 - 2 * kField));

  int used_;
  Vector low_;
};

using PairTag = hn::ScalableTag<uint16_t>;
using NibblesTag = hn::Rebind<uint8_t, PairTag>;
using OctetTag = hn::ScalableTag<uint64_t>;

// Exchanges the codes of each pair, for a stream whose high nibbles come first.
HWY_INLINE void swap_neighbours(CodeTile& tile, size_t count) {
  auto* pairs = reinterpret_cast<uint16_t*>(tile.bytes);
  for (size_t i = 0; 2 * i < count; i += hn::Lanes(PairTag())) {
    const auto pair = hn::Load(PairTag(), pairs + i);
    hn::Store(hn::ShiftLeft<8>(pair) | hn::ShiftRight<8>(pair), PairTag(), pairs + i);
  }
}

// Fills `out` with codes of `bits` bits, a multiple of 8 of them. Spoils the tile.
inline HWY_NOINLINE void pack_codes(CodeTile& tile, unsigned bits, Bytes out) {
  std::byte* codes = tile.bytes;
  if (bits == 4) {
    for (size_t i = 0; i < out.size(); i += hn::Lanes(PairTag())) {
      const auto pairs = hn::Load(PairTag(), reinterpret_cast<const uint16_t*>(codes) + i);
      hn::Store(hn::TruncateTo(NibblesTag(), pairs | hn::ShiftRight<4>(pairs)), NibblesTag(),
                reinterpret_cast<uint8_t*>(codes) + i);
    }
  } else if (bits != 8) {
    const FieldPairs<8> bytes(bits);
    const FieldPairs<16> halves(bits);
    const FieldPairs<32> wholes(bits);
    const size_t octets = out.size() / bits;
    for (size_t i = 0; i < octets; i += hn::Lanes(OctetTag())) {
      uint64_t* at = reinterpret_cast<uint64_t*>(codes) + i;
      hn::Store(wholes.join(halves.join(bytes.join(hn::Load(OctetTag(), at)))), OctetTag(), at);
    }
#pragma GCC unroll 4
    for (size_t i = 0; i < octets; ++i) std::memmove(codes + i * bits, codes + i * 8, 8);
  }
  std::memcpy(out.data(), codes, out.size());
}

// The inverse, for any number of codes of 1 to 8 bits that fits the tile.
inline HWY_NOINLINE void unpack_codes(ConstBytes packed, unsigned bits, CodeTile& tile) {
  std::byte* codes = tile.bytes;
  // The input is put at the tile's end, so that the output, which grows from the start, never
  // overtakes it.
  std::byte* input = codes + kTileCodes + 64 - packed.size();
  std::memcpy(bits == 8 ? codes : input, packed.data(), packed.size());
  if (bits == 4) {
    for (size_t i = 0; i < packed.size(); i += hn::Lanes(PairTag())) {
      const auto nibbles = hn::PromoteTo(
          PairTag(), hn::LoadU(NibblesTag(), reinterpret_cast<const uint8_t*>(input) + i));
      hn::Store((nibbles | hn::ShiftLeft<4>(nibbles)) & hn::Set(PairTag(), 0x0F0F), PairTag(),
                reinterpret_cast<uint16_t*>(codes) + i);
    }
  } else if (bits != 8) {
    const FieldPairs<8> bytes(bits);
    const FieldPairs<16> halves(bits);
    const FieldPairs<32> wholes(bits);
    const size_t octets = ceil_div(packed.size(), bits);
#pragma GCC unroll 4
    for (size_t i = 0; i < octets; ++i) std::memmove(codes + i * 8, input + i * bits, 8);
    for (size_t i = 0; i < octets; i += hn::Lanes(OctetTag())) {
      uint64_t* at = reinterpret_cast<uint64_t*>(codes) + i;
      hn::Store(bytes.split(halves.split(wholes.split(hn::Load(OctetTag(), at)))), OctetTag(), at);
    }
  }
}

}  // namespace graftfs::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
