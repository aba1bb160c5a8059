// Encodes ggml's block types, a tile at a time.

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <vector>

#include "codec/arithmetic.h"
#include "codec/ggml.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/kernels/ggml_blocks.cpp"
#include <hwy/foreach_target.h>

#include "codec/kernels/k_blocks-inl.h"
#include "codec/kernels/small_blocks-inl.h"
#include "codec/kernels/table_blocks-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graftfs::HWY_NAMESPACE {
namespace {

constexpr size_t kTileValues = kLanes * kLaneValues;

// A value x of importance q weighs q * sqrt(v + x * x). Here v is the mean square of its row or
// of its block, or twice the latter. For Q6_K it weighs just q.
enum class Weighing : uint8_t { None, Importance, ByRow, ByBlock, ByBlockTwice };

struct TileEncoder {
  Dtype dtype;
  void (*encode)(Dtype dtype, BlockTile& tile, BlockWriter& out);
  Weighing weighing = Weighing::None;
};

constexpr TileEncoder kTileEncoders[] = {
    {Dtype::Q8_0, encode_q8_0_blocks},
    {Dtype::Q4_0, encode_blocks_around_zero, Weighing::ByRow},
    {Dtype::Q5_0, encode_blocks_around_zero, Weighing::ByRow},
    {Dtype::Q4_1, encode_blocks_from_least, Weighing::ByRow},
    {Dtype::Q5_1, encode_blocks_from_least, Weighing::ByRow},
    {Dtype::Q2_K, encode_q2_k_blocks, Weighing::ByBlock},
    {Dtype::Q3_K, encode_q3_k_blocks, Weighing::ByBlockTwice},
    {Dtype::Q4_K, encode_offset_blocks, Weighing::ByBlockTwice},
    {Dtype::Q5_K, encode_offset_blocks, Weighing::ByBlockTwice},
    {Dtype::Q6_K, encode_q6_k_blocks, Weighing::Importance},
    {Dtype::IQ4_NL, encode_iq4_blocks, Weighing::ByBlockTwice},
    {Dtype::IQ4_XS, encode_iq4_blocks, Weighing::ByBlockTwice},
    {Dtype::MXFP4, encode_fp4_blocks},
    {Dtype::NVFP4, encode_fp4_blocks},
    {Dtype::F8_E4M3, encode_fp8_values}};

const TileEncoder* find_tile_encoder(Dtype dtype) {
  const auto* found = std::ranges::find(kTileEncoders, dtype, &TileEncoder::dtype);
  return found != std::end(kTileEncoders) ? found : nullptr;
}

bool has_tile_encoder(Dtype dtype, bool weighted) {
  const TileEncoder* encoder = find_tile_encoder(dtype);
  return encoder != nullptr && (!weighted || encoder->weighing != Weighing::None);
}

// Gives the tiles of some rows their weights.
class TileWeigher {
 public:
  TileWeigher(const TileEncoder& encoder, Dtype from, ConstBytes in,
              std::span<const float> importances)
      : weighing_(encoder.weighing),
        block_(dtype_block(encoder.dtype)),
        columns_(importances.size()),
        importances_(columns_ + kLaneValues) {
    // A lane may run on from the end of one row into the next.
    std::ranges::copy(importances, importances_.begin());
    for (size_t i = 0; i < kLaneValues; ++i) importances_[columns_ + i] = importances_[i];
    if (weighing_ == Weighing::ByRow) measure_rows(from, in);
  }

  // `first` is the place of the tile's first value.
  void weigh(size_t first, BlockTile& tile) const {
    LaneStarts starts;
    for (size_t lane = 0; lane < kLanes; ++lane)
      starts[lane] = reinterpret_cast<const std::byte*>(
          &importances_[(first + lane * kLaneValues) % columns_]);
    load_columns(Dtype::F32, starts, kLaneValues, tile.weights.values);
    if (weighing_ == Weighing::Importance) return;

    const size_t size = block_;
    PerSubBlock means;
    if (weighing_ == Weighing::ByRow) {
      copy_row_means(first, means);
    } else {
      const float factor =
          (weighing_ == Weighing::ByBlock ? 1.0F : 2.0F) / static_cast<float>(size);
      for (size_t block = 0; block < kLaneValues / size; ++block)
        means.set(block, sum_of_squares(tile.x.sub_block(block, size), floats(0)) * floats(factor));
    }
    for (size_t block = 0; block < kLaneValues / size; ++block)
      for (size_t i = block * size; i < (block + 1) * size; ++i)
        tile.weights.set(i, tile.weights[i] * hn::Sqrt(means[block] + tile.x[i] * tile.x[i]));
  }

 private:
  // Each lane sums one row. Spare lanes repeat the last.
  void measure_rows(Dtype from, ConstBytes in) {
    const size_t width = dtype_width(from), rows = in.size() / width / columns_;
    row_means_.resize(rows + kLanes);
    for (size_t row = 0; row < rows; row += kLanes) {
      Floats sum = floats(0);
      for (size_t column = 0; column < columns_; column += kLaneValues) {
        const size_t count = std::min(kLaneValues, columns_ - column);
        LaneStarts starts;
        for (size_t lane = 0; lane < kLanes; ++lane)
          starts[lane] = &in[(std::min(row + lane, rows - 1) * columns_ + column) * width];
        Columns<kLaneValues> x;
        load_columns(from, starts, count, x.values);
        sum = sum_of_squares(x.first(count), sum);
      }
      hn::StoreU(sum / floats(static_cast<float>(columns_)), FloatTag(), &row_means_[row]);
    }
  }

  void copy_row_means(size_t first, PerSubBlock& means) const {
    size_t row = first / columns_, column = first % columns_;
    for (size_t lane = 0; lane < kLanes; ++lane) {
      for (size_t block = 0; block < kLaneValues / block_; ++block) {
        means.values[block * kLanes + lane] = row < row_means_.size() ? row_means_[row] : 0;
        column += block_;
        if (column < columns_) continue;
        column = 0;
        ++row;
      }
    }
  }

  Weighing weighing_;
  size_t block_, columns_;
  std::vector<float> importances_, row_means_;
};

// False if a value is not finite, or so large that no F16 could scale it. Sums stay finite then.
bool load_tile(Dtype dtype, const std::byte* values, BlockTile& tile) {
  constexpr float kLargestScalable = 0x1p30F;
  const size_t lane_bytes = kLaneValues * dtype_width(dtype);
  LaneStarts starts;
  for (size_t lane = 0; lane < kLanes; ++lane) starts[lane] = values + lane * lane_bytes;
  return load_columns(dtype, starts, kLaneValues, tile.x.values) < kLargestScalable;
}

bool blocks_kernel(Dtype from, ConstBytes in, Dtype to, Bytes out,
                   std::span<const float> importances) {
  const TileEncoder& encoder = *find_tile_encoder(to);
  const size_t lane_bytes = kLaneValues / dtype_block(to) * dtype_width(to);
  const size_t in_bytes = kTileValues * dtype_width(from), out_bytes = kLanes * lane_bytes;
  BlockTile tile;
  tile.has_importances = !importances.empty();
  std::optional<TileWeigher> weigher;
  if (tile.has_importances) weigher.emplace(encoder, from, in, importances);
  // A short last tile is padded with zeros here, and then encoded to here.
  std::vector<std::byte> spare;
  for (size_t done = 0; done * in_bytes < in.size(); ++done) {
    const ConstBytes rest = in.subspan(done * in_bytes);
    const Bytes place = out.subspan(done * out_bytes);
    const bool is_short = rest.size() < in_bytes;
    if (is_short) {
      spare.resize(in_bytes);
      std::ranges::copy(rest, spare.begin());
    }
    if (!load_tile(from, is_short ? spare.data() : rest.data(), tile)) return false;
    // The CPU does not foresee reads that hop between lanes.
    for (size_t ahead = in_bytes; ahead < std::min(2 * in_bytes, rest.size()); ahead += 64) __builtin_prefetch(&rest[ahead]);
    if (weigher) weigher->weigh(done * kTileValues, tile);
    BlockWriter writer(is_short ? spare.data() : place.data(), lane_bytes);
    encoder.encode(to, tile, writer);
    if (!writer.all_fit()) return false;
    if (is_short) std::memcpy(place.data(), spare.data(), place.size());
  }
  return true;
}

}  // namespace
}  // namespace graftfs::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graftfs {
namespace {

// Only the ratios of importances matter. Where ggml's sums would overflow or vanish, and so wipe
// out the weight, this returns others that say the same.
std::vector<float> tamed_importances(std::span<const float> importances, float largest) {
  std::vector<float> tamed(importances.size(), 1);
  for (size_t i = 0; largest > 0 && i < tamed.size(); ++i)
    tamed[i] = std::ldexp(importances[i], -std::ilogb(largest));
  return tamed;
}

}  // namespace

HWY_EXPORT(blocks_kernel);
HWY_EXPORT(has_tile_encoder);

bool can_encode_blocks(Dtype dtype) { return HWY_DYNAMIC_DISPATCH(has_tile_encoder)(dtype, false); }

bool blocks_use_importances(Dtype dtype) {
  return HWY_DYNAMIC_DISPATCH(has_tile_encoder)(dtype, true);
}

bool encode_blocks(Dtype from, ConstBytes in, Dtype to, Bytes out,
                   std::span<const float> importances) {
  if (!can_encode_blocks(to) || in.size() % (size_t{dtype_block(to)} * dtype_width(from)) != 0 ||
      in.size() / dtype_width(from) / dtype_block(to) * dtype_width(to) != out.size())
    fail("{} bytes of {} do not make {} of {}", in.size(), dtype_name(from), out.size(),
         dtype_name(to));
  if (!blocks_use_importances(to)) importances = {};
  std::vector<float> tamed;
  if (const size_t columns = importances.size(); columns > 0) {
    if (columns % dtype_block(to) != 0 || in.size() / dtype_width(from) % columns != 0)
      fail("{} bytes of {} do not make rows of {} values of {}", in.size(), dtype_name(from),
           columns, dtype_name(to));
    const float largest = largest_magnitude(Dtype::F32, std::as_bytes(importances));
    if (!std::isfinite(largest) || std::ranges::min(importances) < 0) return false;
    if (largest < 0x1p-64F || largest > 0x1p64F)
      importances = tamed = tamed_importances(importances, largest);
  }
  return HWY_DYNAMIC_DISPATCH(blocks_kernel)(from, in, to, out, importances);
}

}  // namespace graftfs
#endif
