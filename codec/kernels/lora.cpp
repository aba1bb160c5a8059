#include "codec/lora.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/kernels/lora.cpp"
#include <hwy/foreach_target.h>  // Must precede highway.h.

#include "codec/kernels/pairs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graftfs::HWY_NAMESPACE {
namespace {

constexpr size_t kPanel = PackedFactor::kPanelColumns;
// Four rows of two vectors are eight independent sums, which hides the latency of each.
constexpr size_t kTileRows = 4;
constexpr size_t kTileColumns = 8 * kPanel;
static_assert(kPanel % kPairedLanes == 0);

// In a row, each vector of even columns is followed by its vector of odd ones.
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

// `left` is [rank, kTileRows], and `panels` starts at the tile's first column. `fetch(column)` asks
// for memory, which then arrives while the multipliers are busy.
template <typename Fetch>
HWY_INLINE void multiply_tile(const float* left, const PackedFactor::PanelRow* panels, size_t rank,
                              size_t columns, Tile& tile, const Fetch& fetch) {
  for (size_t column = 0; column < columns; column += kPairedLanes) {
    const PackedFactor::PanelRow* right = panels + column / kPanel * rank;
    const size_t lane = column % kPanel / 2;
    if (lane == 0) fetch(column);
    Floats sums[kTileRows][2];
    HWY_UNROLL(4)
    for (auto& row : sums) row[0] = row[1] = floats(0);
    HWY_UNROLL(2)
    for (size_t k = 0; k < rank; ++k) {
      const Floats even = load_aligned(right[k].even + lane);
      const Floats odd = load_aligned(right[k].odd + lane);
      HWY_UNROLL(4)
      for (size_t i = 0; i < kTileRows; ++i) {
        const Floats factor = floats(left[k * kTileRows + i]);
        sums[i][0] = fused_multiply_add(factor, even, sums[i][0]);
        sums[i][1] = fused_multiply_add(factor, odd, sums[i][1]);
      }
    }
    HWY_UNROLL(4)
    for (size_t i = 0; i < kTileRows; ++i) {
      store_aligned(sums[i][0], &tile[i][column]);
      store_aligned(sums[i][1], &tile[i][column + kLanes]);
    }
  }
}

template <Dtype In, Dtype Out>
HWY_INLINE void add_product(float* product, float scale, bool round_delta, const std::byte* weight,
                            std::byte* out, size_t count, Peak& peak) {
  const auto merge = [&](Floats values, Floats sums) GRAFTFS_INLINE {
    Floats delta = sums * floats(scale);
    if (round_delta) {
      peak.add(delta);
      delta = round_to<In>(delta);
    }
    const Floats merged = values + delta;
    peak.add(merged);
    return merged;
  };
  size_t done = 0;
  for (; Out == Dtype::BF16 && done + kPairedLanes <= count; done += kPairedLanes) {
    const Words pairs = load_pairs(weight + done * kWidth<In>);
    const Floats even = merge(even_of(pairs), load_aligned(product + done));
    const Floats odd = merge(odd_of(pairs), load_aligned(product + done + kLanes));
    store_pairs(even, odd, out + done * kWidth<Out>);
  }
  for (size_t i = done; i < count; i += kPairedLanes)
    hn::StoreInterleaved2(load_aligned(product + i), load_aligned(product + i + kLanes), FloatTag(),
                          product + i);
  for_each_vector(count - done, [&](size_t first, size_t lanes) GRAFTFS_INLINE {
    const size_t i = done + first;
    const Floats sums = load<Dtype::F32>(reinterpret_cast<const std::byte*>(product + i), lanes);
    store<Out>(merge(load<In>(weight + i * kWidth<In>, lanes), sums), out + i * kWidth<Out>, lanes);
  });
}

template <Dtype In, Dtype Out>
bool merge_tiles(const LowRankUpdate& update, const std::byte* weight, std::byte* out,
                 size_t stride) {
  const size_t rank = update.right.rank(), columns = update.right.columns();
  const size_t rows = update.left.size() / rank;
  std::vector<float> left(round_up(rows, kTileRows) * rank);
  for (size_t row = 0; row < rows; ++row) {
    float* place = &left[(row - row % kTileRows) * rank + row % kTileRows];
    for (size_t k = 0; k < rank; ++k) place[k * kTileRows] = update.left[k * rows + row];
  }
  HWY_ALIGN Tile tile;
  Peak peak;
  // Going down before going across keeps a tile's panels in the L1 cache.
  for (size_t column = 0; column < columns; column += kTileColumns) {
    const size_t width = std::min(kTileColumns, columns - column);
    const auto* panels = &update.right.panels()[column / kPanel * rank];
    for (size_t row = 0; row < rows; row += kTileRows) {
      const size_t height = std::min(kTileRows, rows - row);
      const std::byte* from = weight + (row * stride + column) * kWidth<In>;
      std::byte* to = out + (row * stride + column) * kWidth<Out>;
      multiply_tile(&left[row * rank], panels, rank, width, tile, [=](size_t at) GRAFTFS_INLINE {
        HWY_UNROLL(4)
        for (size_t i = 0; i < kTileRows; ++i) {
          __builtin_prefetch(from + (i * stride + at) * kWidth<In>);
          __builtin_prefetch(to + (i * stride + at) * kWidth<Out>);
        }
      });
      for (size_t i = 0; i < height; ++i) {
        add_product<In, Out>(tile[i], update.scale, update.round_delta,
                             from + i * stride * kWidth<In>, to + i * stride * kWidth<Out>, width,
                             peak);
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
      panels_(ceil_div(columns_, kPanelColumns) * rank) {
  for (size_t k = 0; k < rank; ++k) {
    for (size_t column = 0; column < columns_; ++column) {
      PanelRow& row = panels_[column / kPanelColumns * rank + k];
      (column % 2 == 0 ? row.even : row.odd)[column % kPanelColumns / 2] =
          values[k * columns_ + column];
    }
  }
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
