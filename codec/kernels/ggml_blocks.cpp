// Feeds the encoders of ggml's block types, a tile at a time.

#include "codec/ggml.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/kernels/ggml_blocks.cpp"
#include <hwy/foreach_target.h>

#include "codec/kernels/k_blocks-inl.h"
#include "codec/kernels/small_blocks-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graftfs::HWY_NAMESPACE {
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
