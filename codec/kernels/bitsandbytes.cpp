#include "codec/bitsandbytes.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "codec/arithmetic.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/kernels/bitsandbytes.cpp"
#include <hwy/foreach_target.h>

#include "codec/kernels/codes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graftfs::HWY_NAMESPACE {
namespace {

// The library divides by no magnitude that is smaller.
constexpr float kLeastMagnitude = 1e-38F;

// A table's entries in ascending order.
struct SortedTable {
  explicit SortedTable(std::span<const float> table) : codes(table.size()) {
    std::iota(codes.begin(), codes.end(), 0);
    std::ranges::stable_sort(codes, {}, [&](uint32_t code) { return table[code]; });
    for (size_t i = 1; i < codes.size(); ++i)
      midpoints.push_back((table[codes[i - 1]] + table[codes[i]]) / 2);
  }

  // A value that lies on a midpoint takes the lower entry.
  HWY_INLINE Words nearest(Floats values) const {
    Floats code = from_bits(words(codes[0]));
    for (size_t i = 0; i < midpoints.size(); ++i)
      code = hn::IfThenElse(values > floats(midpoints[i]), from_bits(words(codes[i + 1])), code);
    return bits_of(code);
  }

  std::vector<uint32_t> codes;
  std::vector<float> midpoints;
};

bool encode_by_table_kernel(std::span<const float> values, std::span<const float> table,
                            uint64_t block_size, Bytes codes, Bytes magnitudes) {
  HWY_ASSERT(block_size % 2 == 0 && block_size <= kTileCodes);
  const SortedTable sorted(table);
  const unsigned bits = table.size() == 16 ? 4 : 8;
  CodeTile tile;
  for (size_t first = 0; first < values.size(); first += block_size) {
    const size_t count = std::min(block_size, values.size() - first);
    const ConstBytes block = std::as_bytes(values.subspan(first, count));
    const float magnitude = largest_magnitude(Dtype::F32, block);
    if (!std::isfinite(magnitude)) return false;
    const float divisor = std::max(magnitude, kLeastMagnitude);
    // The library divides a short block, and multiplies the others.
    const bool is_short = count < block_size;
    const Floats factor = floats(is_short ? divisor : 1 / divisor);
    std::memcpy(&magnitudes[first / block_size * 4], is_short ? &divisor : &magnitude, 4);
    for_each_vector(count, [&](size_t i, size_t lanes) GRAFTFS_INLINE {
      const Floats value = load<Dtype::F32>(&block[i * 4], lanes);
      store_codes(sorted.nearest(is_short ? value / factor : value * factor), tile.bytes + i,
                  kLanes);
    });
    if (count % 2 != 0) store_codes(sorted.nearest(floats(0)), tile.bytes + count, 1);
    if (bits == 4) swap_neighbours(tile, count);
    pack_codes(tile, bits, codes.subspan(first * bits / 8, ceil_div(count * bits, 8)));
  }
  return true;
}

bool encode_over_127_kernel(std::span<const float> values, uint64_t columns, Bytes codes,
                            Bytes magnitudes) {
  for (size_t first = 0; first < values.size(); first += columns) {
    const ConstBytes row = std::as_bytes(values.subspan(first, columns));
    const float magnitude = largest_magnitude(Dtype::F32, row);
    if (!std::isfinite(magnitude)) return false;
    std::memcpy(&magnitudes[first / columns * 4], &magnitude, 4);
    const float factor = 1 / std::max(magnitude, kLeastMagnitude) * 127;
    const Floats finite_factor = floats(std::isfinite(factor) ? factor : 0);
    for_each_vector(columns, [&](size_t i, size_t lanes) GRAFTFS_INLINE {
      store_codes(integer_code(load<Dtype::F32>(&row[i * 4], lanes) * finite_factor),
                  &codes[first + i], lanes);
    });
  }
  return true;
}

}  // namespace
}  // namespace graftfs::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graftfs {

HWY_EXPORT(encode_by_table_kernel);
HWY_EXPORT(encode_over_127_kernel);

bool encode_by_table(std::span<const float> values, std::span<const float> table,
                     uint64_t block_size, Bytes codes, Bytes magnitudes) {
  return HWY_DYNAMIC_DISPATCH(encode_by_table_kernel)(values, table, block_size, codes, magnitudes);
}

bool encode_over_127(std::span<const float> values, uint64_t columns, Bytes codes,
                     Bytes magnitudes) {
  return HWY_DYNAMIC_DISPATCH(encode_over_127_kernel)(values, columns, codes, magnitudes);
}

}  // namespace graftfs
#endif
