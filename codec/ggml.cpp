#include "codec/ggml.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "codec/arithmetic.h"

namespace graftfs {
namespace {

constexpr size_t kMxfp4CodeBytes = 16;

class BlockReader {
 public:
  explicit BlockReader(ConstBytes bytes) : bytes_(bytes) {}

  int bits(size_t place, size_t shift, int count) const {
    return std::to_integer<int>(bytes_[place]) >> shift & ((1 << count) - 1);
  }
  int signed_byte(size_t place) const { return std::to_integer<int8_t>(bytes_[place]); }
  // Byte j of 16 holds elements j and j + 16.
  int nibble(size_t start, size_t i) const { return bits(start + i % 16, i / 16 * 4, 4); }
  int five_bits(size_t start, size_t i) const {
    return nibble(start + 4, i) | bits(start + i / 8, i % 8, 1) << 4;
  }
  float half(size_t place) const {
    float value = 0;
    widen(Dtype::F16, bytes_.subspan(place, 2), {&value, 1});
    return value;
  }

 private:
  ConstBytes bytes_;
};

void fill_scaled(std::span<float> out, float scale, float offset, const auto& code_of) {
  for (size_t i = 0; i < out.size(); ++i) out[i] = scale * static_cast<float>(code_of(i)) + offset;
}

template <bool kFiveBits>
void decode_offset_k(const BlockReader& block, std::span<float> out) {
  const float scale = block.half(0), minimum = block.half(2);
  for (size_t sub = 0; sub < 8; ++sub) {
    const auto six_bits = [&](size_t of_minimum) {
      const size_t low = 4 + 4 * of_minimum + sub % 4;
      return static_cast<float>(sub < 4 ? block.bits(low, 0, 6)
                                        : block.bits(8 + sub, 4 * of_minimum, 4) |
                                              block.bits(low, 6, 2) << 4);
    };
    fill_scaled(
        out.subspan(32 * sub, 32), scale * six_bits(0), -minimum * six_bits(1), [&](size_t i) {
          const int low = block.bits((kFiveBits ? 48 : 16) + sub / 2 * 32 + i, sub % 2 * 4, 4);
          return kFiveBits ? low | block.bits(16 + i, sub, 1) << 4 : low;
        });
  }
}

void decode_q6_k(const BlockReader& block, std::span<float> out) {
  const float scale = block.half(208);
  for (size_t sub = 0; sub < 16; ++sub) {
    const float own = scale * static_cast<float>(block.signed_byte(192 + sub));
    fill_scaled(out.subspan(16 * sub, 16), own, 0, [&](size_t within) {
      const size_t half = sub / 8, i = sub % 8 * 16 + within;
      return (block.bits(64 * half + i % 64, i / 64 * 4, 4) |
              block.bits(128 + 32 * half + i % 32, i / 32 * 2, 2) << 4) -
             32;
    });
  }
}

void decode_mxfp4(const BlockReader& block, std::span<float> out) {
  constexpr std::array kDoubled{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  fill_scaled(out, std::ldexp(1.0F, block.bits(0, 0, 8) - 128), 0,
              [&](size_t i) { return kDoubled.at(block.nibble(1, i)); });
}

using Values = std::span<float>;

struct BlockFormat {
  Dtype dtype;
  // Where its one or two F16 scales start.
  uint16_t scales_at, scale_count;
  void (*decode)(const BlockReader&, Values) = nullptr;
};

constexpr auto kBlockFormats = std::to_array<BlockFormat>({
    {Dtype::Q8_0, 0, 1,
     [](const BlockReader& block, Values out) {
       fill_scaled(out, block.half(0), 0, [&](size_t i) { return block.signed_byte(2 + i); });
     }},
    {Dtype::Q4_0, 0, 1,
     [](const BlockReader& block, Values out) {
       fill_scaled(out, block.half(0), 0, [&](size_t i) { return block.nibble(2, i) - 8; });
     }},
    {Dtype::Q5_0, 0, 1,
     [](const BlockReader& block, Values out) {
       fill_scaled(out, block.half(0), 0, [&](size_t i) { return block.five_bits(2, i) - 16; });
     }},
    {Dtype::Q5_1, 0, 2,
     [](const BlockReader& block, Values out) {
       fill_scaled(out, block.half(0), block.half(2),
                   [&](size_t i) { return block.five_bits(4, i); });
     }},
    {Dtype::Q4_K, 0, 2, decode_offset_k<false>},
    {Dtype::Q5_K, 0, 2, decode_offset_k<true>},
    {Dtype::Q6_K, 208, 1, decode_q6_k},
    {Dtype::MXFP4, 0, 0, decode_mxfp4},
    {Dtype::Q4_1, 0, 2},
    {Dtype::Q2_K, 80, 2},
    {Dtype::Q3_K, 108, 1},
    {Dtype::IQ2_XXS, 0, 1},
    {Dtype::IQ2_XS, 0, 1},
    {Dtype::IQ3_XXS, 0, 1},
    {Dtype::IQ1_S, 0, 1},
    {Dtype::IQ4_NL, 0, 1},
    {Dtype::IQ3_S, 0, 1},
    {Dtype::IQ2_S, 0, 1},
    {Dtype::IQ4_XS, 0, 1},
    {Dtype::TQ1_0, 52, 1},
    {Dtype::TQ2_0, 64, 1},
    {Dtype::Q2_0, 0, 1},
});

BlockFormat block_format(Dtype dtype) {
  const auto* found = std::ranges::find(kBlockFormats, dtype, &BlockFormat::dtype);
  return found != kBlockFormats.end() ? *found : BlockFormat{dtype, 0, 0};
}

}  // namespace

void repack_mxfp4(ConstBytes codes, ConstBytes scales, Bytes out) {
  constexpr std::byte kLow{0x0F};
  for (size_t block = 0; block < scales.size(); ++block) {
    const ConstBytes in = codes.subspan(block * kMxfp4CodeBytes, kMxfp4CodeBytes);
    const Bytes packed = out.subspan(block * (1 + kMxfp4CodeBytes), 1 + kMxfp4CodeBytes);
    packed[0] = scales[block];
    for (size_t i = 0; i < kMxfp4CodeBytes / 2; ++i) {
      const std::byte early = in[i], late = in[i + kMxfp4CodeBytes / 2];
      packed[1 + 2 * i] = (early & kLow) | late << 4;
      packed[2 + 2 * i] = early >> 4 | (late & ~kLow);
    }
  }
}

bool can_decode_blocks(Dtype dtype) { return block_format(dtype).decode != nullptr; }

void decode_blocks(Dtype dtype, ConstBytes in, std::span<float> out) {
  const size_t width = dtype_width(dtype), elements = dtype_block(dtype);
  const auto decode = block_format(dtype).decode;
  for (size_t block = 0; block < in.size() / width; ++block)
    decode(BlockReader(in.subspan(block * width, width)), out.subspan(block * elements, elements));
}

// The upper byte of an F16 holds its whole exponent, so a scale that is cut in two is no trouble.
std::optional<uint64_t> find_bad_scale(Dtype dtype, uint64_t offset, ConstBytes bytes) {
  constexpr std::byte kExponent{0x7C};
  const BlockFormat format = block_format(dtype);
  const uint64_t width = dtype_width(dtype), end = offset + bytes.size();
  for (uint64_t start = offset - offset % width; start < end; start += width) {
    for (uint64_t scale = 0; scale < format.scale_count; ++scale) {
      const uint64_t place = start + format.scales_at + 2 * scale + 1;
      if (place >= offset && place < end && (bytes[place - offset] & kExponent) == kExponent)
        return start / width;
    }
  }
  return std::nullopt;
}

}  // namespace graftfs
