// Decodes ggml's block types, a tile at a time.

#include <algorithm>

#include "codec/arithmetic.h"
#include "codec/kernels/ggml_layouts.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/kernels/ggml_values.cpp"
#include <hwy/foreach_target.h>

#include "codec/kernels/floats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graftfs::HWY_NAMESPACE {
namespace {

// Replaces each code with its level.
void look_up_levels(UnpackedBlocks& tile) {
  const hn::ScalableTag<uint8_t> tag;
  const auto* levels = reinterpret_cast<const uint8_t*>(tile.levels);
  const auto zero = hn::Set(tag, tile.zero);
  for (size_t i = 0; i < UnpackedBlocks::kValues; i += hn::Lanes(tag)) {
    const auto codes = hn::Load(tag, tile.codes + i);
    if (levels == nullptr) {
      hn::Store(codes - zero, tag, tile.codes + i);
      continue;
    }
#if HWY_TARGET == HWY_SCALAR
    tile.codes[i] = levels[tile.codes[i]];
#else
    hn::Store(hn::TableLookupBytes(hn::LoadDup128(tag, levels), codes), tag, tile.codes + i);
#endif
  }
}

// A minimum of +0 and a factor of 1 change no value, not even a zero.
bool block_values_kernel(UnpackedBlocks& tile, float factor, Dtype dtype, Bytes out) {
  constexpr size_t kGroup = UnpackedBlocks::kGroup;
  static_assert(kGroup % kLanes == 0);
  look_up_levels(tile);
  return with_plain_float(dtype, [&]<Dtype T>(DtypeTag<T>) HWY_ATTR {
    const hn::Rebind<int8_t, FloatTag> tag;
    const auto* levels = reinterpret_cast<const int8_t*>(tile.codes);
    const Floats last = floats(factor);
    const size_t count = out.size() / kWidth<T>;
    std::byte* to = out.data();
    Peak peak;
    for (size_t i = 0; i < count; i += kLanes) {
      const auto [scale, minimum] = tile.groups[i / kGroup];
      const Ints level = hn::PromoteTo(IntTag(), hn::Load(tag, levels + i));
      const Floats value =
          (floats(scale) * hn::ConvertTo(FloatTag(), level) - floats(minimum)) * last;
      peak.add(value);
      store<T>(value, to + i * kWidth<T>);
    }
    return peak.fits<T>();
  });
}

}  // namespace
}  // namespace graftfs::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graftfs {

HWY_EXPORT(block_values_kernel);

namespace {

bool decode_block_tile(Dtype from, ConstBytes in, Dtype to, Bytes out, float factor) {
  if (!is_block_type(from)) {
    float values[UnpackedBlocks::kValues];
    widen(from, in, values);
    const WeightedTerm term{Dtype::F32, std::as_bytes(std::span(values)), factor};
    return weighted_sum({&term, 1}, to, out);
  }
  if (find_bad_scale(from, 0, in)) return false;
  UnpackedBlocks tile;
  unpack_blocks(from, in, tile);
  return HWY_DYNAMIC_DISPATCH(block_values_kernel)(tile, factor, to, out);
}

}  // namespace

bool decode_blocks(Dtype from, ConstBytes in, Dtype to, Bytes out, float factor) {
  const size_t block = dtype_block(from), width = dtype_width(from), to_width = dtype_width(to);
  const size_t total = in.size() / width * block;
  if (!can_decode_blocks(from) || in.size() % width != 0 || total * to_width != out.size())
    fail("{} bytes of {} do not make {} of {}", in.size(), dtype_name(from), out.size(),
         dtype_name(to));
  for (size_t first = 0; first < total; first += UnpackedBlocks::kValues) {
    const size_t count = std::min(UnpackedBlocks::kValues, total - first);
    if (!decode_block_tile(from, in.subspan(first / block * width, count / block * width), to,
                           out.subspan(first * to_width, count * to_width), factor))
      return false;
  }
  return true;
}

}  // namespace graftfs
#endif
