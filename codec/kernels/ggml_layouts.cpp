// Codes move eight at a time in plain words, so that this is compiled once for all targets.

#include "codec/kernels/ggml_layouts.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace graftfs {
namespace {

using Factors = UnpackedBlocks::Factors;

template <typename Number>
Number number_at(const uint8_t* bytes) {
  Number number{};
  std::memcpy(&number, bytes, sizeof number);
  return number;
}

// The value of a finite float with no sign bit, `kMantissa` stored bits and exponent bias `kBias`.
template <int kMantissa, int kBias>
float unsigned_value(uint32_t code) {
  constexpr uint32_t kRebias = uint32_t{127 - kBias} << 23;
  const auto normal = std::bit_cast<float>((code << (23 - kMantissa)) + kRebias);
  // A subnormal was just given a leading one. The corrected value is the smaller only for those.
  return std::min(normal, normal + normal - std::bit_cast<float>(kRebias + (1U << 23)));
}

inline float half_at(const uint8_t* bytes) {
  const uint32_t bits = number_at<uint16_t>(bytes);
  return std::bit_cast<float>(std::bit_cast<uint32_t>(unsigned_value<10, 15>(bits & 0x7FFF)) |
                              bits >> 15 << 31);
}

// Numbers of `bits` bits, from byte `at` of a block. They fill the lowest bits of `run` bytes, then
// the next bits of the same bytes, and so on, before they go on to the next run.
struct BitField {
  uint8_t at = 0, bits = 0, run = 0;

  constexpr size_t byte_of(size_t i) const { return at + i / (run * 8U / bits) * run + i % run; }
  constexpr unsigned shift_of(size_t i) const { return i / run * bits % 8; }
  constexpr unsigned mask() const { return (1U << bits) - 1; }

  constexpr int read(const uint8_t* block, size_t i) const {
    return static_cast<int>(block[byte_of(i)] >> shift_of(i) & mask());
  }
};

// Each of these gives the factors of all groups of one block.

template <size_t kAt, size_t kGroups>
void one_scale(const uint8_t* block, Factors* out) {
  std::fill_n(out, kGroups, Factors{half_at(block + kAt), 0});
}

void scale_and_offset(const uint8_t* block, Factors* out) {
  out[0] = out[1] = {half_at(block), -half_at(block + 2)};
}

Factors multiples(float scale, int multiple, float minimum = 0, int of_minimum = 0) {
  return {scale * static_cast<float>(multiple), minimum * static_cast<float>(of_minimum)};
}

void q2_k_factors(const uint8_t* block, Factors* out) {
  const float scale = half_at(block + 80), minimum = half_at(block + 82);
  for (size_t i = 0; i < 16; ++i) out[i] = multiples(scale, block[i] & 15, minimum, block[i] >> 4);
}

void q3_k_factors(const uint8_t* block, Factors* out) {
  constexpr BitField kLow{96, 4, 8}, kHigh{104, 2, 4};
  const float scale = half_at(block + 108);
#pragma GCC unroll 16
  for (size_t i = 0; i < 16; ++i)
    out[i] = multiples(scale, (kLow.read(block, i) | kHigh.read(block, i) << 4) - 32);
}

// Q5_K has these too.
void q4_k_factors(const uint8_t* block, Factors* out) {
  const float scale = half_at(block), minimum = half_at(block + 2);
  for (size_t i = 0; i < 4; ++i) {
    const int of_scale = block[4 + i], of_minimum = block[8 + i], late = block[12 + i];
    out[2 * i] = out[2 * i + 1] = multiples(scale, of_scale & 63, minimum, of_minimum & 63);
    out[2 * i + 8] = out[2 * i + 9] = multiples(scale, (late & 15) | of_scale >> 6 << 4, minimum,
                                                late >> 4 | of_minimum >> 6 << 4);
  }
}

void q6_k_factors(const uint8_t* block, Factors* out) {
  const float scale = half_at(block + 208);
  for (size_t i = 0; i < 16; ++i) out[i] = multiples(scale, (block[192 + i] ^ 128) - 128);
}

void iq4_xs_factors(const uint8_t* block, Factors* out) {
  constexpr BitField kLow{4, 4, 1}, kHigh{2, 2, 1};
  const float scale = half_at(block);
#pragma GCC unroll 8
  for (size_t i = 0; i < 8; ++i)
    out[2 * i] = out[2 * i + 1] =
        multiples(scale, (kLow.read(block, i) | kHigh.read(block, i) << 4) - 32);
}

void mxfp4_factors(const uint8_t* block, Factors* out) {
  out[0] = out[1] = {halved_mxfp4_scale(block[0]), 0};
}

void nvfp4_factors(const uint8_t* block, Factors* out) {
  for (size_t i = 0; i < 4; ++i) out[i] = {halved_nvfp4_scale(block[i]), 0};
}

struct BlockLayout {
  Dtype dtype;
  void (*factors)(const uint8_t* block, Factors* out);
  uint8_t zero;
  BitField low, high = {};
  const CodeLevels* levels = nullptr;
};

alignas(16) constexpr CodeLevels kSignLevels{-1, 1};

constexpr auto kBlockLayouts = std::to_array<BlockLayout>({
    {Dtype::Q4_0, one_scale<0, 2>, 8, {2, 4, 16}},
    {Dtype::Q4_1, scale_and_offset, 0, {4, 4, 16}},
    {Dtype::Q5_0, one_scale<0, 2>, 16, {6, 4, 16}, {2, 1, 1}},
    {Dtype::Q5_1, scale_and_offset, 0, {8, 4, 16}, {4, 1, 1}},
    {Dtype::Q8_0, one_scale<0, 2>, 0, {2, 8, 32}},
    {Dtype::Q2_K, q2_k_factors, 0, {16, 2, 32}},
    {Dtype::Q3_K, q3_k_factors, 4, {32, 2, 32}, {0, 1, 32}},
    {Dtype::Q4_K, q4_k_factors, 0, {16, 4, 32}},
    {Dtype::Q5_K, q4_k_factors, 0, {48, 4, 32}, {16, 1, 32}},
    {Dtype::Q6_K, q6_k_factors, 32, {0, 4, 64}, {128, 2, 32}},
    {Dtype::IQ4_NL, one_scale<0, 2>, 0, {2, 4, 16}, {}, &kIq4Levels},
    {Dtype::IQ4_XS, iq4_xs_factors, 0, {8, 4, 16}, {}, &kIq4Levels},
    {Dtype::MXFP4, mxfp4_factors, 0, {1, 4, 16}, {}, &kFp4Levels},
    {Dtype::NVFP4, nvfp4_factors, 0, {4, 4, 8}, {}, &kFp4Levels},
    {Dtype::TQ1_0, one_scale<52, 16>, 1, {}},
    {Dtype::TQ2_0, one_scale<64, 16>, 1, {0, 2, 32}},
    {Dtype::Q1_0, one_scale<0, 8>, 0, {2, 1, 1}, {}, &kSignLevels},
    {Dtype::Q2_0, one_scale<0, 4>, 1, {2, 2, 1}},
});

const BlockLayout* layout_of_blocks(Dtype dtype) {
  return std::ranges::find(kBlockLayouts, dtype, &BlockLayout::dtype);
}

struct StoredBlocks {
  const uint8_t* bytes;
  size_t count, width, values;
};

// For each byte, its numbers of `kBits` bits with a byte each.
template <typename Word, unsigned kBits = 8 / sizeof(Word)>
constexpr auto kSpreadBits = [] {
  std::array<Word, 256> table{};
  for (Word byte = 0; byte < 256; ++byte)
    for (unsigned i = 0; i < sizeof(Word); ++i)
      table[byte] |= (byte >> i * kBits & ((1U << kBits) - 1)) << 8 * i;
  return table;
}();

// Adds a field's bits to the codes, from bit `up` on. It takes the same eight codes of every block
// in turn, so that their place is worked out once.
void add_field(BitField field, unsigned up, StoredBlocks blocks, uint8_t* codes) {
  for (size_t first = 0; field.bits != 0 && first < blocks.values; first += 8) {
    const auto add = [&](const auto& eight_at) {
      const uint8_t* from = blocks.bytes + field.byte_of(first);
#pragma GCC unroll 4
      for (size_t block = 0; block < blocks.count; ++block) {
        uint8_t* to = codes + block * blocks.values + first;
        const uint64_t sum = number_at<uint64_t>(to) | eight_at(from + block * blocks.width);
        std::memcpy(to, &sum, sizeof sum);
      }
    };
    if (field.run > 1) {
      const uint64_t mask = 0x0101010101010101U * field.mask() << up;
      const int turn = static_cast<int>(up - field.shift_of(first));
      add([=](const uint8_t* from) { return std::rotl(number_at<uint64_t>(from), turn) & mask; });
    } else if (field.bits == 1) {
      add([=](const uint8_t* from) { return kSpreadBits<uint64_t>[from[0]] << up; });
    } else {
      add([](const uint8_t* from) {
        return kSpreadBits<uint32_t>[from[0]] | uint64_t{kSpreadBits<uint32_t>[from[1]]} << 32;
      });
    }
  }
}

// A byte of TQ1_0 is a fraction, whose digits in base 3 are codes.
template <size_t kBytes>
void read_trits(const uint8_t* bytes, size_t digits, uint8_t* codes) {
  uint16_t rest[kBytes];
  for (size_t i = 0; i < kBytes; ++i) rest[i] = bytes[i];
  for (size_t digit = 0; digit < digits; ++digit) {
    for (size_t i = 0; i < kBytes; ++i) {
      rest[i] = static_cast<uint16_t>((rest[i] & 0xFF) * 3);
      codes[digit * kBytes + i] = static_cast<uint8_t>(rest[i] >> 8);
    }
  }
}

}  // namespace

float halved_nvfp4_scale(uint8_t code) {
  return code == 0x7F ? 0 : unsigned_value<3, 8>(code & 0x7F);
}

float halved_mxfp4_scale(uint8_t code) {
  return std::bit_cast<float>(code < 2 ? 1U << (21 + code) : (code - 1U) << 23);
}

bool can_decode_blocks(Dtype dtype) {
  return is_plain_float(dtype) || dtype == Dtype::F8_E4M3 ||
         layout_of_blocks(dtype) != kBlockLayouts.end();
}

void unpack_blocks(Dtype dtype, ConstBytes blocks, UnpackedBlocks& out) {
  const BlockLayout& layout = *layout_of_blocks(dtype);
  const StoredBlocks run{reinterpret_cast<const uint8_t*>(blocks.data()),
                         blocks.size() / dtype_width(dtype), dtype_width(dtype),
                         dtype_block(dtype)};
  out.levels = layout.levels;
  out.zero = layout.zero;
  std::memset(out.codes, 0, sizeof out.codes);
  add_field(layout.low, 0, run, out.codes);
  add_field(layout.high, layout.low.bits, run, out.codes);
  for (size_t first = 0, block = 0; block < run.count; ++block, first += run.values) {
    const uint8_t* bytes = run.bytes + block * run.width;
    layout.factors(bytes, out.groups + first / UnpackedBlocks::kGroup);
    if (dtype != Dtype::TQ1_0) continue;
    read_trits<32>(bytes, 5, out.codes + first);
    read_trits<16>(bytes + 32, 5, out.codes + first + 160);
    read_trits<4>(bytes + 48, 4, out.codes + first + 240);
  }
}

}  // namespace graftfs
