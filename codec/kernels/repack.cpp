#include "codec/repack.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "codec/arithmetic.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/kernels/repack.cpp"
#include <hwy/foreach_target.h>

#include "codec/kernels/codes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graftfs::HWY_NAMESPACE {
namespace {

void shift_kernel(ConstBytes codes, unsigned bits, std::span<const uint8_t> addends,
                  unsigned new_bits, Bytes out) {
  const hn::CappedTag<uint8_t, 16> tag;
  const size_t total = codes.size() * 8 / bits, run = total / addends.size();
  HWY_ASSERT(out.size() * 8 == total * new_bits);
  CodeTile tile;
  auto* bytes = reinterpret_cast<uint8_t*>(tile.bytes);
  for (size_t first = 0; first < total; first += kTileCodes) {
    const size_t count = std::min(kTileCodes, total - first);
    unpack_codes(codes.subspan(first * bits / 8, count * bits / 8), bits, tile);
    for (size_t i = 0, place = first / run; i < count; ++place) {
      const auto addend = hn::Set(tag, addends[place]);
      for (const size_t end = std::min(count, (place + 1) * run - first); i < end;
           i += hn::Lanes(tag))
        hn::Store(hn::Load(tag, bytes + i) + addend, tag, bytes + i);
    }
    pack_codes(tile, new_bits, out.subspan(first * new_bits / 8, count * new_bits / 8));
  }
}

}  // namespace
}  // namespace graftfs::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graftfs {

HWY_EXPORT(shift_kernel);

void shift_codes(ConstBytes codes, unsigned bits, std::span<const uint8_t> addends,
                 unsigned new_bits, Bytes out) {
  HWY_DYNAMIC_DISPATCH(shift_kernel)(codes, bits, addends, new_bits, out);
}

namespace {

// A block holds its scales and biases, then any fifth bits, and then the rest of its codes.
struct BlockParts {
  Dtype dtype;
  CodeKind kind;
  unsigned bits, group_size;
  Dtype scale_dtype;
  // A byte holds a code in its low nibble, and in its high one the code this many places later.
  size_t distance;

  bool is_k_quant() const { return scale_dtype == Dtype::F32; }
};

constexpr auto kBlockParts = std::to_array<BlockParts>({
    {Dtype::Q4_0, CodeKind::Offset, 4, 32, Dtype::F16, 16},
    {Dtype::Q5_0, CodeKind::Offset, 5, 32, Dtype::F16, 16},
    {Dtype::Q8_0, CodeKind::Offset, 8, 32, Dtype::F16, 0},
    {Dtype::Q4_1, CodeKind::MlxAffine, 4, 32, Dtype::F16, 16},
    {Dtype::Q5_1, CodeKind::MlxAffine, 5, 32, Dtype::F16, 16},
    {Dtype::Q4_K, CodeKind::MlxAffine, 4, 32, Dtype::F32, 32},
    {Dtype::Q5_K, CodeKind::MlxAffine, 5, 32, Dtype::F32, 32},
    {Dtype::MXFP4, CodeKind::E2M1, 4, 32, Dtype::F8_E8M0, 16},
    {Dtype::NVFP4, CodeKind::E2M1, 4, 16, Dtype::F8_E4M3, 8},
});

// Where the parts of one type's blocks lie. All sizes are for one block.
struct BlockPlaces : BlockParts {
  explicit BlockPlaces(Dtype type)
      : BlockParts(*std::ranges::find(kBlockParts, type, &BlockParts::dtype)),
        values(dtype_block(type)),
        width(dtype_width(type)),
        code_bytes(values * bits / 8),
        scale_bytes(values / group_size * dtype_width(scale_dtype)),
        bias_bytes(kind == CodeKind::MlxAffine ? scale_bytes : 0),
        fifths_at(width - code_bytes),
        low_at(fifths_at + (bits == 5 ? values / 8 : 0)) {}

  size_t values, width, code_bytes, scale_bytes, bias_bytes, fifths_at, low_at;
};

// Codes are moved eight at a time, one in each byte of a word.
constexpr uint64_t kEachByte = 0x0101010101010101, kLowNibbles = 0x0F * kEachByte;
constexpr size_t kCodesAtOnce = 4096;
constexpr std::array<uint8_t, 1> kNoAddend{0}, kOtherSign{128};

uint64_t octet_at(const std::byte* bytes) {
  uint64_t octet = 0;
  std::memcpy(&octet, bytes, sizeof octet);
  return octet;
}

void put_octet(std::byte* bytes, uint64_t octet) { std::memcpy(bytes, &octet, sizeof octet); }

// Gives each code of a block a byte.
void spread_codes(const BlockPlaces& places, const std::byte* block, std::byte* codes) {
  const std::byte* low = block + places.low_at;
  if (places.bits == 8) return static_cast<void>(std::memcpy(codes, low, places.values));
  for (size_t run = 0; run < places.values; run += 2 * places.distance) {
    for (size_t i = run; i < run + places.distance; i += 8, low += 8) {
      put_octet(codes + i, octet_at(low) & kLowNibbles);
      put_octet(codes + i + places.distance, octet_at(low) >> 4 & kLowNibbles);
    }
  }
  if (places.bits != 5) return;
  const std::byte* fifths = block + places.fifths_at;
  for (size_t i = 0; i < places.values; i += 8) {
    // Bit j of one byte goes to the top of byte j. A K-quant has a bit of each byte for each group.
    const uint64_t picked = std::to_integer<uint64_t>(fifths[i / 8]) * kEachByte & 0x8040201008040201;
    const uint64_t ones =
        places.is_k_quant() ? octet_at(fifths + i % 32) >> i / 32 : (picked + 0x7F * kEachByte) >> 7;
    put_octet(codes + i, octet_at(codes + i) | (ones & kEachByte) << 4);
  }
}

void gather_codes(const BlockPlaces& places, const std::byte* codes, std::byte* block) {
  std::byte* low = block + places.low_at;
  if (places.bits == 8) return static_cast<void>(std::memcpy(low, codes, places.values));
  for (size_t run = 0; run < places.values; run += 2 * places.distance)
    for (size_t i = run; i < run + places.distance; i += 8, low += 8)
      put_octet(low, (octet_at(codes + i) & kLowNibbles) |
                         (octet_at(codes + i + places.distance) & kLowNibbles) << 4);
  if (places.bits != 5) return;
  for (size_t i = 0; i < places.values; i += 8)
    block[places.fifths_at + i / 8] =
        static_cast<std::byte>((octet_at(codes + i) >> 4 & kEachByte) * 0x0102040810204080 >> 56);
}

// Two F16 factors multiply six bits for each group, which F32 holds exactly.
void multiply_out_scales(const std::byte* block, std::byte* scales, std::byte* biases) {
  std::array<float, 2> factors{};
  widen(Dtype::F16, {block, 4}, factors);
  factors[1] = -factors[1];
  const auto byte_at = [&](size_t place) { return std::to_integer<unsigned>(block[4 + place]); };
  for (size_t which = 0; which < 2; ++which) {
    std::array<float, 8> products{};
    for (size_t group = 0; group < 4; ++group) {
      const unsigned early = byte_at(4 * which + group), late = byte_at(8 + group) >> 4 * which;
      products[group] = factors[which] * static_cast<float>(early & 63);
      products[group + 4] = factors[which] * static_cast<float>((late & 15) | early >> 6 << 4);
    }
    std::memcpy(which == 0 ? scales : biases, products.data(), sizeof products);
  }
}

// Scales take from one to four bytes, for which a call of memcpy is slow.
void copy_few(const std::byte* from, size_t count, std::byte* to) {
  if (count == 1) *to = *from;
  if (count == 2) std::memcpy(to, from, 2);
  if (count == 4) std::memcpy(to, from, 4);
}

}  // namespace

std::optional<Encoding> stream_encoding(Dtype block_type) {
  const auto* parts = std::ranges::find(kBlockParts, block_type, &BlockParts::dtype);
  if (parts == kBlockParts.end()) return std::nullopt;
  return Encoding{parts->kind, parts->bits, parts->group_size, parts->scale_dtype, Dtype::F32};
}

bool split_blocks(Dtype block_type, ConstBytes blocks, Bytes codes, Bytes scales, Bytes biases) {
  const BlockPlaces places(block_type);
  const size_t total = blocks.size() / places.width, step = kCodesAtOnce / places.values;
  HWY_ASSERT(scales.size() == total * places.scale_bytes &&
             biases.size() == total * places.bias_bytes);
  std::array<std::byte, kCodesAtOnce> spread{};
  for (size_t first = 0; first < total; first += step) {
    const size_t count = std::min(step, total - first);
    for (size_t i = first; i < first + count; ++i) {
      const std::byte* block = &blocks[i * places.width];
      std::byte *scale = &scales[i * places.scale_bytes], *bias = biases.data() + i * places.bias_bytes;
      spread_codes(places, block, &spread[(i - first) * places.values]);
      if (places.is_k_quant()) multiply_out_scales(block, scale, bias);
      copy_few(block, places.scale_bytes, scale);
      copy_few(block + places.scale_bytes, places.bias_bytes, bias);
    }
    shift_codes(std::span(spread).first(count * places.values), 8,
                places.bits == 8 ? kOtherSign : kNoAddend, places.bits,
                codes.subspan(first * places.code_bytes, count * places.code_bytes));
  }
  // ggml reads the scale 0x7F as zero, and every other without its sign.
  if (block_type == Dtype::NVFP4)
    for (std::byte& scale : scales) scale &= std::byte{scale == std::byte{0x7F} ? uint8_t{0} : uint8_t{0x7F}};
  return all_finite(places.scale_dtype, scales) && all_finite(places.scale_dtype, biases);
}

void join_blocks(Dtype block_type, ConstBytes codes, ConstBytes scales, ConstBytes biases,
                 Bytes blocks) {
  const BlockPlaces places(block_type);
  const size_t total = blocks.size() / places.width, step = kCodesAtOnce / places.values;
  HWY_ASSERT(!places.is_k_quant() && scales.size() == total * places.scale_bytes &&
             biases.size() == total * places.bias_bytes);
  std::array<std::byte, kCodesAtOnce> spread{};
  for (size_t first = 0; first < total; first += step) {
    const size_t count = std::min(step, total - first);
    shift_codes(codes.subspan(first * places.code_bytes, count * places.code_bytes), places.bits,
                places.bits == 8 ? kOtherSign : kNoAddend, 8,
                std::span(spread).first(count * places.values));
    for (size_t i = first; i < first + count; ++i) {
      std::byte* block = &blocks[i * places.width];
      copy_few(&scales[i * places.scale_bytes], places.scale_bytes, block);
      copy_few(biases.data() + i * places.bias_bytes, places.bias_bytes, block + places.scale_bytes);
      gather_codes(places, &spread[(i - first) * places.values], block);
    }
  }
}

}  // namespace graftfs
#endif
