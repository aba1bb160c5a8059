#pragma once

// The arithmetic of merging a low-rank adapter into a matrix.

#include <vector>

#include "base/bytes.h"
#include "codec/dtype.h"

namespace graftfs {

// The right factor of a product, regrouped so that the kernel reads it front to back.
class PackedFactor {
 public:
  static constexpr size_t kPanelColumns = 32;

  // The even and the odd columns lie apart, as they do when pairs of BF16 are widened.
  struct alignas(64) PanelRow {
    float even[kPanelColumns / 2], odd[kPanelColumns / 2];
  };

  // `values` is [rank, columns].
  PackedFactor(std::span<const float> values, size_t rank);

  size_t rank() const { return rank_; }
  size_t columns() const { return columns_; }
  // As [panels, rank], the last panel padded with zeros.
  std::span<const PanelRow> panels() const { return panels_; }

 private:
  size_t rank_, columns_;
  std::vector<PanelRow> panels_;
};

// delta[i, j] = scale * sum(left[k, i] * right[k, j]). The sum starts at zero and takes one fused
// multiply-add for each k in ascending order, on every CPU.
struct LowRankUpdate {
  std::span<const float> left;  // As [rank, rows].
  const PackedFactor& right;
  float scale;
  bool round_delta = false;  // To the weight's dtype, before it is added.
};

// out = T(weight + delta), where T is `dtype` itself or F32. Rows start `stride` elements apart
// in both spans. Returns false if a result is NaN or infinite.
[[nodiscard]] bool add_low_rank(const LowRankUpdate& update, Dtype dtype, ConstBytes weight,
                                Dtype out_dtype, Bytes out, size_t stride);

// DoRA needs these norms. Squares are summed in double, in an order that does not depend on the
// CPU.
double sum_of_squares(std::span<const float> values);
void add_squares(std::span<const float> values, std::span<double> sums);
void multiply_each(std::span<float> values, std::span<const float> factors);

}  // namespace graftfs
