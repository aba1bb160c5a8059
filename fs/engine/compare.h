#pragma once

// Comparing the contents of tensors, in parallel and within a fixed memory budget.

#include <optional>
#include <string>
#include <vector>

#include "overlay/tensor/tensor.h"

namespace graftfs {

// A tensor of the first target and one of the second. `name` is for errors.
struct TensorPair {
  std::string_view name;
  Tensor before, after;
};

// Equal for tensors that are stored in parts of the same dtypes and shapes.
std::string storage_form(const Tensor& tensor);

// For pairs of one storage form. Reads only as far as the first difference, and not at all where
// the expressions are the same.
std::vector<bool> have_same_bytes(const std::vector<TensorPair>& pairs, unsigned threads);

// Equal for tensors whose bytes are known to be equal without reading them.
Digest expression_digest(const Tensor& tensor);
// Hashes of up to `limit` bytes of each part.
std::vector<Digest> content_digests(const std::vector<NamedTensor>& tensors, uint64_t limit,
                                    unsigned threads);

// Sums over the elements a of one tensor and b of another. Figures are NaN where undefined.
struct ValueSums {
  double largest_error = 0, error_squares = 0, before_squares = 0, after_squares = 0, products = 0;

  void add(const ValueSums& other);
  double max_error() const;
  double relative_rms() const;
  double cosine() const;
};

// Quantized weights are decoded. Null for a pair whose shapes differ, or whose values cannot be
// read. The figures do not depend on `threads`.
std::vector<std::optional<ValueSums>> compare_values(const std::vector<TensorPair>& pairs,
                                                     unsigned threads);

}  // namespace graftfs
