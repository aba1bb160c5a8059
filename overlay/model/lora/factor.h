#pragma once

#include <memory>
#include <vector>

#include "codec/lora.h"
#include "overlay/tensor/tensor.h"

namespace graftfs {

// A or B of an adapter, seen as [rank, length] whichever way it is stored.
class LoraFactor {
 public:
  static LoraFactor of_a(const Tensor& a) { return {a, true}; }
  static LoraFactor of_b(const Tensor& b) { return {b, false}; }

  const DataPtr& data() const { return data_; }
  Dtype dtype() const { return dtype_; }
  uint64_t rank() const { return rank_; }
  uint64_t length() const { return length_; }

  // A band is a stretch of the length that fits easily in the CPU's cache.
  uint64_t band_length() const;

  // Reads [first, first + count) along the length, as [rank, count].
  std::vector<float> read(uint64_t first, uint64_t count) const;

  // Returns the band that starts at `first`. Every row of a weight needs every band of its right
  // factor, so the most recent ones stay in memory, within one budget for the process.
  std::shared_ptr<const PackedFactor> packed_band(uint64_t first) const;

 private:
  LoraFactor(const Tensor& tensor, bool rank_first);

  DataPtr data_;
  Dtype dtype_;
  bool rank_first_;
  uint64_t rank_, length_;
};

// Reads elements [first, first + out.size()) of `data` as F32.
void read_widened(const Data& data, Dtype dtype, uint64_t first, std::span<float> out);

}  // namespace graftfs
