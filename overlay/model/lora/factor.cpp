#include "overlay/model/lora/factor.h"

#include <algorithm>
#include <tuple>

#include "base/buffer.h"
#include "base/lru.h"
#include "codec/arithmetic.h"

namespace graftfs {
namespace {

constexpr uint64_t kLoraBandBytes = 256 * kKiB;
// This is enough for a whole factor of rank 256 with 28,672 inputs.
constexpr uint64_t kRecentBandsBytes = 32 * kMiB;

// A band is identified by its data's digest, dtype, rank, axis order and first index.
using BandKey = std::tuple<Digest, Dtype, uint64_t, bool, uint64_t>;

}  // namespace

void read_widened(const Data& data, Dtype dtype, uint64_t first, std::span<float> out) {
  const unsigned width = dtype_width(dtype);
  Buffer stored(out.size() * width);
  data.read(first * width, stored.bytes());
  widen(dtype, stored.bytes(), out);
}

LoraFactor::LoraFactor(const Tensor& tensor, bool rank_first)
    : data_(tensor.data()),
      dtype_(tensor.dtype()),
      rank_first_(rank_first),
      rank_(tensor.shape()[rank_first ? 0 : 1]),
      length_(tensor.shape()[rank_first ? 1 : 0]) {}

uint64_t LoraFactor::band_length() const {
  const uint64_t panel_bytes = rank_ * PackedFactor::kPanelColumns * sizeof(float);
  return ceil_div(kLoraBandBytes, panel_bytes) * PackedFactor::kPanelColumns;
}

std::vector<float> LoraFactor::read(uint64_t first, uint64_t count) const {
  std::vector<float> values(rank_ * count);
  if (rank_first_) {
    for (uint64_t k = 0; k < rank_; ++k)
      read_widened(*data_, dtype_, k * length_ + first,
                   std::span(values).subspan(k * count, count));
    return values;
  }
  std::vector<float> stored(values.size());
  read_widened(*data_, dtype_, first * rank_, stored);
  for (uint64_t i = 0; i < count; ++i)
    for (uint64_t k = 0; k < rank_; ++k) values[k * count + i] = stored[i * rank_ + k];
  return values;
}

std::shared_ptr<const PackedFactor> LoraFactor::packed_band(uint64_t first) const {
  static Lru<BandKey, PackedFactor> recent(kRecentBandsBytes);
  const BandKey key{data_->traits().digest, dtype_, rank_, rank_first_, first};
  if (auto band = recent.find(key)) return band;
  // Two workers may both pack a band, since neither may wait for the other.
  const uint64_t count = std::min(band_length(), length_ - first);
  auto band = std::make_shared<const PackedFactor>(read(first, count), rank_);
  recent.insert(key, band, band->panels().size_bytes());
  return band;
}

}  // namespace graftfs
