#include "codec/decode.h"

#include <algorithm>
#include <cmath>
#include <vector>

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
  const float* table = nullptr;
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
    case CodeKind::Over127:
      return write([](Words code, Floats scale, Floats) GRAFTFS_INLINE {
        return integer_value((code ^ words(128)) - words(128)) * scale * floats(1.0F / 127);
      });
    case CodeKind::Table:
      return write([table = tile.table](Words code, Floats scale, Floats)
                       GRAFTFS_INLINE { return table_value(table, code) * scale; });
  }
}

// The scales of one row whose groups are out of order.
struct ScatteredGroups {
  static constexpr size_t kRun = 256;  // Columns that are looked up at a time.
  using Pair = std::array<float, 2>;

  std::vector<float> scales, offsets;
  std::vector<Pair> pairs;         // Both, so that one move fetches them.
  std::vector<uint32_t> group_of;  // With a run of slack.
};

// Writes R((value - offset) * scale), for the columns from `first` on. Plain moves are twice as
// quick as gathers.
template <Dtype R>
void scale_by_group(const ScatteredGroups& groups, size_t first, std::span<const float> values,
                    std::byte* out) {
  constexpr size_t kRun = ScatteredGroups::kRun;
  const uint32_t* group_of = groups.group_of.data() + first;
  const ScatteredGroups::Pair* pairs = groups.pairs.data();
  HWY_ALIGN float found[2 * kRun];
  for (size_t start = 0; start < values.size(); start += kRun) {
#pragma GCC unroll 16
    for (size_t i = 0; i < kRun; ++i)
      std::memcpy(found + 2 * i, pairs + group_of[start + i], sizeof *pairs);
    for_each_vector(std::min(kRun, values.size() - start),
                    [&](size_t i, size_t lanes) GRAFTFS_INLINE {
                      Floats scale, offset;
                      hn::LoadInterleaved2(FloatTag(), found + 2 * i, scale, offset);
                      store<R>((load_aligned(&values[start + i]) - offset) * scale,
                               out + (start + i) * kWidth<R>, lanes);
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
      : encoding_(encoding), run_(run), dtype_(dtype) {
    tile_.table = run.table.data();
    if (run.group_of.empty()) return;
    const size_t groups = ceil_div(run.columns, encoding.group_size);
    scattered_.scales.resize(groups);
    scattered_.offsets.resize(groups);
    scattered_.pairs.resize(groups);
    scattered_.group_of.resize(run.columns + ScatteredGroups::kRun);
    std::memcpy(scattered_.group_of.data(), run.group_of.data(), run.group_of.size_bytes());
    // No index may lead out of bounds.
    uint32_t* indexes = scattered_.group_of.data();
    const Words last = words(static_cast<uint32_t>(groups - 1));
    for (size_t i = 0; i < run.columns; i += kLanes)
      hn::StoreU(hn::Min(hn::LoadU(WordTag(), indexes + i), last), WordTag(), indexes + i);
    // The tiles give the bare values of the codes.
    tile_.scales[0] = 1;
    tile_.offsets[0] = 0;
  }

  // Decodes a row, or several whose groups follow on. `first_scale` is that of its first group.
  bool decode_row(ConstBytes codes, size_t first_scale, Bytes out) {
    const size_t width = dtype_width(dtype_);
    const size_t total = out.size() / width;
    const size_t group_size = encoding_.group_size;
    float bound =
        is_scattered() ? load_scales(first_scale, scattered_.scales, scattered_.offsets) : 0;
    for (size_t group = 0; group < scattered_.pairs.size(); ++group)
      scattered_.pairs[group] = {scattered_.scales[group], scattered_.offsets[group]};
    for (size_t first = 0; first < total; first += kTileCodes) {
      const size_t count = std::min(kTileCodes, total - first);
      const ConstBytes packed =
          codes.subspan(first * encoding_.bits / 8, ceil_div(count * encoding_.bits, 8));
      if (encoding_.kind == CodeKind::E4M3 && has_e4m3_nan(packed)) return false;
      tile_.count = count;
      tile_.first_group_size = is_scattered() ? count : group_size - first % group_size;
      unpack_codes(packed, encoding_.bits, tile_.codes);
      if (encoding_.kind == CodeKind::Table) swap_neighbours(tile_.codes, count);
      const size_t groups = ceil_div(first % group_size + count, group_size);
      if (!is_scattered())
        bound = load_scales(first_scale + first / group_size, {tile_.scales, groups},
                            {tile_.offsets, groups});
      if (std::isnan(bound) || !write_tile(first, bound, out.subspan(first * width, count * width)))
        return false;
    }
    return true;
  }

 private:
  bool is_scattered() const { return !run_.group_of.empty(); }

  // Returns a bound on the size of the tile's values, or NaN if a scale or offset is not finite.
  float load_scales(size_t first, std::span<float> scales, std::span<float> offsets) {
    const size_t width = dtype_width(encoding_.scale_dtype), groups = scales.size();
    widen(encoding_.scale_dtype, run_.scales.subspan(first * width, groups * width), scales);
    apply_global_scale(encoding_.global, run_.global_scale, scales);
    if (run_.offsets.empty())
      std::ranges::fill(offsets, 0.0F);
    else
      widen(encoding_.scale_dtype, run_.offsets.subspan(first * width, groups * width), offsets);

    const float scale = largest_magnitude(Dtype::F32, std::as_bytes(scales));
    const float offset =
        run_.offsets.empty() ? 0 : largest_magnitude(Dtype::F32, std::as_bytes(offsets));
    if (!std::isfinite(scale) || !std::isfinite(offset)) return NAN;
    return (448 + offset) * scale + offset;
  }

  bool write_tile(size_t first, float bound, Bytes out) {
    const Dtype rounding = encoding_.rounding;
    const Bytes rounded =
        rounding == dtype_ ? out : Bytes(rounded_, tile_.count * dtype_width(rounding));
    if (is_scattered())
      decode_tile<Dtype::F32>(encoding_, tile_, reinterpret_cast<std::byte*>(bare_));
    with_plain_float(rounding, [&]<Dtype R>(DtypeTag<R>) HWY_ATTR {
      if (is_scattered())
        return scale_by_group<R>(scattered_, first, {bare_, tile_.count}, rounded.data());
      decode_tile<R>(encoding_, tile_, rounded.data());
    });
    if (rounding != dtype_) return convert(rounding, rounded, dtype_, out);
    // Ordinary weights are far from overflow, and need no second look.
    return bound < (dtype_ == Dtype::F16 ? 0x1p15F : 0x1p127F) || all_finite(dtype_, out);
  }

  const Encoding& encoding_;
  const DecodeRun& run_;
  Dtype dtype_;
  DecodeTile tile_;
  ScatteredGroups scattered_;
  HWY_ALIGN float bare_[kTileCodes];
  std::byte rounded_[kTileCodes * sizeof(float)];
};

bool decode_kernel(const Encoding& encoding, const DecodeRun& run, Dtype dtype, Bytes out) {
  if (run.codes.empty()) return true;
  HWY_ASSERT(encoding.bits >= 1 && encoding.bits <= 8 && encoding.group_size > 0);
  HWY_ASSERT(run.columns > 0 && (run.group_of.empty() || run.group_of.size() == run.columns));
  HWY_ASSERT(encoding.kind != CodeKind::Table || (encoding.bits == 4 && run.table.size() == 16));
  const size_t code_bytes = ceil_div(run.columns * encoding.bits, 8);
  const size_t rows = run.codes.size() / code_bytes;
  const size_t row_bytes = run.columns * dtype_width(dtype);
  const size_t row_groups = ceil_div(run.columns, encoding.group_size);
  const size_t scale_count = run.scales.size() / dtype_width(encoding.scale_dtype);
  const bool shared = scale_count != rows * row_groups;
  HWY_ASSERT(out.size() >= rows * row_bytes && (!shared || scale_count == row_groups));
  HWY_ASSERT(run.offsets.empty() || run.offsets.size() == run.scales.size());

  Decoder decoder(encoding, run, dtype);
  if (!shared && run.group_of.empty() && run.columns % encoding.group_size == 0 &&
      run.columns * encoding.bits % 8 == 0)
    return decoder.decode_row(run.codes, 0, out.first(rows * row_bytes));
  for (size_t row = 0; row < rows; ++row) {
    if (!decoder.decode_row(run.codes.subspan(row * code_bytes, code_bytes),
                            shared ? 0 : row * row_groups, out.subspan(row * row_bytes, row_bytes)))
      return false;
  }
  return true;
}

// One round of a transposition: each pair of runs exchanges fields of `kBits` bits.
template <int kBits>
HWY_INLINE void exchange_fields(Words (&runs)[8]) {
  constexpr size_t kApart = kBits / 4;
  const Words low = words(~0U / ((1U << kBits) + 1));
#pragma GCC unroll 8
  for (size_t run = 0; run < 8; ++run) {
    if ((run & kApart) != 0) continue;
    const Words differing = (hn::ShiftRight<kBits>(runs[run]) ^ runs[run | kApart]) & low;
    runs[run] = runs[run] ^ hn::ShiftLeft<kBits>(differing);
    runs[run | kApart] = runs[run | kApart] ^ differing;
  }
}

void transpose_nibbles_kernel(ConstBytes in, uint64_t run_words, Towards towards, Bytes out) {
  const size_t run_bytes = run_words * 4;
  HWY_ASSERT(in.size() == out.size() && in.size() % (8 * run_bytes) == 0);
  size_t from[8], to[8];
  for (size_t run = 0; run < 8; ++run) {
    from[run] = run * run_bytes;
    to[run] = kAwqRowOfNibble[run] * run_bytes;
    if (towards == Towards::Awq) std::swap(from[run], to[run]);
  }
  for (size_t start = 0; start < in.size(); start += 8 * run_bytes) {
    for_each_vector(run_words, [&](size_t i, size_t lanes) GRAFTFS_INLINE {
      Words runs[8];
#pragma GCC unroll 8
      for (size_t run = 0; run < 8; ++run)
        runs[run] = bits_of(load<Dtype::F32>(&in[start + from[run] + i * 4], lanes));
      exchange_fields<16>(runs);
      exchange_fields<8>(runs);
      exchange_fields<4>(runs);
#pragma GCC unroll 8
      for (size_t run = 0; run < 8; ++run)
        store<Dtype::F32>(from_bits(runs[run]), &out[start + to[run] + i * 4], lanes);
    });
  }
}

}  // namespace
}  // namespace graftfs::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graftfs {

HWY_EXPORT(decode_kernel);
HWY_EXPORT(transpose_nibbles_kernel);

bool decode(const Encoding& encoding, const DecodeRun& run, Dtype dtype, Bytes out) {
  return HWY_DYNAMIC_DISPATCH(decode_kernel)(encoding, run, dtype, out);
}

void transpose_nibbles(ConstBytes in, uint64_t run_words, Towards towards, Bytes out) {
  HWY_DYNAMIC_DISPATCH(transpose_nibbles_kernel)(in, run_words, towards, out);
}

}  // namespace graftfs
#endif
