#include "codec/lora.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/kernels/lora.cpp"
#include <hwy/foreach_target.h>  // Must precede highway.h.

#include "codec/kernels/floats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graftfs::HWY_NAMESPACE {
namespace {

constexpr size_t kPanel = PackedFactor::kPanelColumns;
// Four rows of two vectors are eight independent sums, which hides the latency of each.
constexpr size_t kTileRows = 4;
constexpr size_t kTileColumns = 8 * kPanel;
static_assert(kPanel % (2 * kLanes) == 0);

using Tile = float[kTileRows][kTileColumns];

// Highway's MulAdd rounds twice on a CPU that cannot fuse.
HWY_INLINE Floats fused_multiply_add(Floats a, Floats b, Floats c) {
#if HWY_NATIVE_FMA
  return hn::MulAdd(a, b, c);
#else
  float as[kLanes], bs[kLanes], cs[kLanes];
  hn::StoreU(a, FloatTag(), as);
  hn::StoreU(b, FloatTag(), bs);
  hn::StoreU(c, FloatTag(), cs);
  for (size_t i = 0; i < kLanes; ++i) cs[i] = std::fma(as[i], bs[i], cs[i]);
  return hn::LoadU(FloatTag(), cs);
#endif
}

HWY_INLINE void prefetch(const std::byte* start, size_t bytes) {
  constexpr size_t kLineBytes = 64;
  for (size_t at = 0; at < bytes; at += kLineBytes) __builtin_prefetch(start + at);
}

// `left` is [rank, kTileRows], and `panels` starts at the tile's first column.
void multiply_tile(const float* left, const float* panels, size_t rank, size_t columns,
                   Tile& tile) {
  for (size_t column = 0; column < columns; column += 2 * kLanes) {
    const float* right = panels + column / kPanel * kPanel * rank + column % kPanel;
    Floats sums[kTileRows][2];
    HWY_UNROLL(4)
    for (auto& row : sums) row[0] = row[1] = floats(0);
    HWY_UNROLL(2)
    for (size_t k = 0; k < rank; ++k) {
      const Floats first = hn::LoadU(FloatTag(), right + k * kPanel);
      const Floats second = hn::LoadU(FloatTag(), right + k * kPanel + kLanes);
      HWY_UNROLL(4)
      for (size_t i = 0; i < kTileRows; ++i) {
        const Floats factor = floats(left[k * kTileRows + i]);
        sums[i][0] = fused_multiply_add(factor, first, sums[i][0]);
        sums[i][1] = fused_multiply_add(factor, second, sums[i][1]);
      }
    }
    HWY_UNROLL(4)
    for (size_t i = 0; i < kTileRows; ++i) {
      hn::Store(sums[i][0], FloatTag(), &tile[i][column]);
      hn::Store(sums[i][1], FloatTag(), &tile[i][column + kLanes]);
    }
  }
}

template <Dtype In, Dtype Out>
HWY_INLINE void add_product(const float* product, float scale, bool round_delta,
                            const std::byte* weight, std::byte* out, size_t count, Peak& peak) {
  for_each_vector(count, [&](size_t first, size_t lanes) GRAFTFS_INLINE {
    const auto* sums = reinterpret_cast<const std::byte*>(product + first);
    Floats delta = load<Dtype::F32>(sums, lanes) * floats(scale);
    if (round_delta) {
      peak.add(delta);
      delta = round_to<In>(delta);
    }
    const Floats merged = load<In>(weight + first * kWidth<In>, lanes) + delta;
    peak.add(merged);
    store<Out>(merged, out + first * kWidth<Out>, lanes);
  });
}

template <Dtype In, Dtype Out>
bool merge_tiles(const LowRankUpdate& update, const std::byte* weight, std::byte* out,
                 size_t stride) {
  const size_t rank = update.right.rank(), columns = update.right.columns();
  const size_t rows = update.left.size() / rank;
  std::vector<float> left(rank * kTileRows);
  HWY_ALIGN Tile tile;
  Peak peak;
  for (size_t row = 0; row < rows; row += kTileRows) {
    const size_t height = std::min(kTileRows, rows - row);
    for (size_t k = 0; k < rank; ++k)
      std::copy_n(&update.left[k * rows + row], height, &left[k * kTileRows]);
    for (size_t column = 0; column < columns; column += kTileColumns) {
      const size_t width = std::min(kTileColumns, columns - column);
      // The memory is fetched while the multipliers are busy.
      for (size_t i = 0; i < height; ++i) {
        const size_t at = (row + i) * stride + column;
        prefetch(weight + at * kWidth<In>, width * kWidth<In>);
        prefetch(out + at * kWidth<Out>, width * kWidth<Out>);
      }
      multiply_tile(left.data(), &update.right.panels()[column * rank], rank, width, tile);
      for (size_t i = 0; i < height; ++i) {
        const size_t at = (row + i) * stride + column;
        add_product<In, Out>(tile[i], update.scale, update.round_delta, weight + at * kWidth<In>,
                             out + at * kWidth<Out>, width, peak);
      }
    }
  }
  return peak.fits<Out>();
}

}  // namespace

bool merge_low_rank(const LowRankUpdate& update, Dtype dtype, const std::byte* weight,
                    Dtype out_dtype, std::byte* out, size_t stride) {
  return with_plain_float(dtype, [&]<Dtype T>(DtypeTag<T>) HWY_ATTR {
    return out_dtype == T ? merge_tiles<T, T>(update, weight, out, stride)
                          : merge_tiles<T, Dtype::F32>(update, weight, out, stride);
  });
}

}  // namespace graftfs::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graftfs {

HWY_EXPORT(merge_low_rank);

PackedFactor::PackedFactor(std::span<const float> values, size_t rank)
    : rank_(rank),
      columns_(values.size() / rank),
      panels_(round_up(columns_, kPanelColumns) * rank) {
  for (size_t column = 0; column < columns_; column += kPanelColumns)
    for (size_t k = 0; k < rank; ++k)
      std::copy_n(&values[k * columns_ + column], std::min(kPanelColumns, columns_ - column),
                  &panels_[column * rank + k * kPanelColumns]);
}

bool add_low_rank(const LowRankUpdate& update, Dtype dtype, ConstBytes weight, Dtype out_dtype,
                  Bytes out, size_t stride) {
  const size_t rows = update.left.size() / update.right.rank();
  const size_t reach = rows == 0 ? 0 : (rows - 1) * stride + update.right.columns();
  if (weight.size() < reach * dtype_width(dtype) || out.size() < reach * dtype_width(out_dtype) ||
      (out_dtype != dtype && out_dtype != Dtype::F32))
    fail("a low-rank update does not fit its weight");
  return HWY_DYNAMIC_DISPATCH(merge_low_rank)(update, dtype, weight.data(), out_dtype, out.data(),
                                              stride);
}

double sum_of_squares(std::span<const float> values) {
  // Several sums at once, since each addition would wait for the last.
  std::array<double, 8> sums{};
  size_t first = 0;
  for (; first + sums.size() <= values.size(); first += sums.size())
    add_squares(values.subspan(first, sums.size()), sums);
  add_squares(values.subspan(first), sums);
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

void add_squares(std::span<const float> values, std::span<double> sums) {
  for (size_t i = 0; i < values.size(); ++i) sums[i] += double{values[i]} * values[i];
}

void multiply_each(std::span<float> values, std::span<const float> factors) {
  for (size_t i = 0; i < values.size(); ++i) values[i] *= factors[i];
}

}  // namespace graftfs
#endif
