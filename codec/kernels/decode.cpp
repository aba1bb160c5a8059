#include "codec/decode.h"

#include <algorithm>
#include <cmath>

#include "codec/arithmetic.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/kernels/decode.cpp"
#include <hwy/foreach_target.h>

#include "codec/kernels/codes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graftfs::HWY_NAMESPACE {
namespace {

// A piece of one row, ready for the arithmetic.
struct DecodeTile {
  size_t count = 0;
  size_t first_group_size = 0;  // What is left of the group that the tile starts in.
  CodeTile codes;
  // One for each group that the tile touches.
  HWY_ALIGN float scales[kTileCodes];
  HWY_ALIGN float offsets[kTileCodes];
};

// Writes R(value(code, scale, offset)) for each code.
template <Dtype R, typename Value>
HWY_INLINE void write_values(const DecodeTile& tile, size_t group_size, std::byte* out,
                             const Value& value) {
  const size_t total = tile.count;
  size_t first = 0;
  for (size_t group = 0, end = tile.first_group_size; first < total; ++group, end += group_size) {
    const Floats scale = floats(tile.scales[group]);
    const Floats offset = floats(tile.offsets[group]);
    const size_t count = std::min(end, total) - first;
    for_each_vector(count, [&](size_t i, size_t lanes) GRAFTFS_INLINE {
      const Words code = load_unsigned<uint8_t>(tile.codes.bytes + first + i);
      store<R>(value(code, scale, offset), out + (first + i) * kWidth<R>, lanes);
    });
    first += count;
  }
}

template <Dtype R>
void decode_tile(const Encoding& encoding, const DecodeTile& tile, std::byte* out) {
  const auto write = [&](const auto& value)
                         GRAFTFS_INLINE { write_values<R>(tile, encoding.group_size, out, value); };
  const uint32_t half = 1U << (encoding.bits - 1);
  // Flipping its top bit turns two's complement into the offset form.
  const uint32_t flip = encoding.kind == CodeKind::Signed ? half : 0;
  switch (encoding.kind) {
    case CodeKind::E4M3:
      return write([](Words code, Floats scale, Floats)
                       GRAFTFS_INLINE { return e4m3_value(code) * scale; });
    case CodeKind::E2M1:
      return write([](Words code, Floats scale, Floats)
                       GRAFTFS_INLINE { return e2m1_value(code) * scale; });
    case CodeKind::Offset:
    case CodeKind::Signed:
      return write([half, flip](Words code, Floats scale, Floats offset) GRAFTFS_INLINE {
        return (integer_value((code ^ words(flip)) - words(half)) - offset) * scale;
      });
    case CodeKind::MlxAffine:
      return write([](Words code, Floats scale, Floats offset) GRAFTFS_INLINE {
        return round_to<R>(integer_value(code) * scale) + offset;
      });
  }
}

void apply_global_scale(GlobalScale how, float global_scale, std::span<float> scales) {
  if (how == GlobalScale::None) return;
  const Floats global = floats(global_scale);
  auto* bytes = reinterpret_cast<std::byte*>(scales.data());
  for_each_vector(scales.size(), [&](size_t i, size_t lanes) GRAFTFS_INLINE {
    const Floats scale = load<Dtype::F32>(bytes + i * sizeof(float), lanes);
    store<Dtype::F32>(how == GlobalScale::Divides ? scale / global : scale * global,
                      bytes + i * sizeof(float), lanes);
  });
}

class Decoder {
 public:
  Decoder(const Encoding& encoding, const DecodeRun& run, Dtype dtype)
      : encoding_(encoding), run_(run), dtype_(dtype) {}

  // Decodes a row, or several whose groups follow on. `first_scale` is that of its first group.
  bool decode_row(ConstBytes codes, size_t first_scale, Bytes out) {
    const size_t width = dtype_width(dtype_);
    const size_t total = out.size() / width;
    const size_t group_size = encoding_.group_size;
    for (size_t first = 0; first < total; first += kTileCodes) {
      const size_t count = std::min(kTileCodes, total - first);
      const ConstBytes packed =
          codes.subspan(first * encoding_.bits / 8, count * encoding_.bits / 8);
      if (encoding_.kind == CodeKind::E4M3 && has_e4m3_nan(packed)) return false;
      tile_.count = count;
      tile_.first_group_size = group_size - first % group_size;
      unpack_codes(packed, encoding_.bits, tile_.codes);
      const size_t groups = ceil_div(first % group_size + count, group_size);
      const float bound = load_scales(first_scale + first / group_size, groups);
      if (std::isnan(bound) || !write_tile(bound, out.subspan(first * width, count * width)))
        return false;
    }
    return true;
  }

 private:
  // Returns a bound on the size of the tile's values, or NaN if a scale or offset is not finite.
  float load_scales(size_t first, size_t groups) {
    const size_t width = dtype_width(encoding_.scale_dtype);
    const std::span scales(tile_.scales, groups);
    const std::span offsets(tile_.offsets, groups);
    widen(encoding_.scale_dtype, run_.scales.subspan(first * width, groups * width), scales);
    apply_global_scale(encoding_.global, run_.global_scale, scales);
    if (run_.offsets.empty())
      std::memset(offsets.data(), 0, offsets.size_bytes());
    else
      widen(encoding_.scale_dtype, run_.offsets.subspan(first * width, groups * width), offsets);

    const float scale = largest_magnitude(Dtype::F32, std::as_bytes(scales));
    const float offset =
        run_.offsets.empty() ? 0 : largest_magnitude(Dtype::F32, std::as_bytes(offsets));
    if (!std::isfinite(scale) || !std::isfinite(offset)) return NAN;
    return (448 + offset) * scale + offset;
  }

  bool write_tile(float bound, Bytes out) {
    const Dtype rounding = encoding_.rounding;
    const Bytes rounded =
        rounding == dtype_ ? out : Bytes(rounded_, tile_.count * dtype_width(rounding));
    with_plain_float(rounding, [&]<Dtype R>(DtypeTag<R>)
                                   HWY_ATTR { decode_tile<R>(encoding_, tile_, rounded.data()); });
    if (rounding != dtype_) return convert(rounding, rounded, dtype_, out);
    // Ordinary weights are far from overflow, and need no second look.
    return bound < (dtype_ == Dtype::F16 ? 0x1p15F : 0x1p127F) || all_finite(dtype_, out);
  }

  const Encoding& encoding_;
  const DecodeRun& run_;
  Dtype dtype_;
  DecodeTile tile_;
  std::byte rounded_[kTileCodes * sizeof(float)];
};

bool decode_kernel(const Encoding& encoding, const DecodeRun& run, Dtype dtype, Bytes out) {
  if (run.codes.empty()) return true;
  HWY_ASSERT(encoding.bits >= 1 && encoding.bits <= 8 && encoding.group_size > 0);
  const size_t code_bytes = run.columns * encoding.bits / 8;
  HWY_ASSERT(code_bytes > 0 && run.columns * encoding.bits % 8 == 0);
  const size_t rows = run.codes.size() / code_bytes;
  const size_t row_bytes = run.columns * dtype_width(dtype);
  const size_t row_groups = ceil_div(run.columns, encoding.group_size);
  const size_t scale_count = run.scales.size() / dtype_width(encoding.scale_dtype);
  const bool shared = scale_count != rows * row_groups;
  HWY_ASSERT(out.size() >= rows * row_bytes && (!shared || scale_count == row_groups));
  HWY_ASSERT(run.offsets.empty() || run.offsets.size() == run.scales.size());

  Decoder decoder(encoding, run, dtype);
  if (!shared && run.columns % encoding.group_size == 0)
    return decoder.decode_row(run.codes, 0, out.first(rows * row_bytes));
  for (size_t row = 0; row < rows; ++row) {
    if (!decoder.decode_row(run.codes.subspan(row * code_bytes, code_bytes),
                            shared ? 0 : row * row_groups, out.subspan(row * row_bytes, row_bytes)))
      return false;
  }
  return true;
}

}  // namespace
}  // namespace graftfs::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graftfs {

HWY_EXPORT(decode_kernel);

bool decode(const Encoding& encoding, const DecodeRun& run, Dtype dtype, Bytes out) {
  return HWY_DYNAMIC_DISPATCH(decode_kernel)(encoding, run, dtype, out);
}

}  // namespace graftfs
#endif
