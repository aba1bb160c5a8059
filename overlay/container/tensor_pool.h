#pragma once

#include <mutex>
#include <span>

#include "overlay/tensor/tensor.h"

namespace graftfs {

struct PlacedTensor {
  SharedTensor named;
  uint64_t offset;  // In the file.

  const std::string& name() const { return named->name; }
  const Tensor& tensor() const { return named->tensor; }
  uint64_t end() const { return offset + tensor().data_ref().size(); }

  bool operator==(const PlacedTensor&) const = default;
};

// The tensors of a file, in the order of their bytes. Immutable, and cheap to copy.
class PlacedTensors : public std::span<const PlacedTensor> {
 public:
  PlacedTensors() = default;
  explicit PlacedTensors(std::vector<PlacedTensor> tensors);

 private:
  std::shared_ptr<const std::vector<PlacedTensor>> owner_;
};

// Lets the views of one plan hold each named tensor, and each file's list of them, only once.
class TensorPool {
 public:
  // A single view has nothing to share, so it skips the search for named tensors.
  explicit TensorPool(bool has_several_views) : shares_(has_several_views) {}

  SharedTensor share(std::string name, const Tensor& tensor);
  // Several threads may call this one at once.
  PlacedTensors share(std::vector<PlacedTensor> tensors);

  // Splits each quantized weight into its stored parts, and returns all tensors sorted by name.
  std::vector<SharedTensor> as_stored(Tensors tensors);

 private:
  bool shares_;
  // Both are keyed by a hash of the value.
  std::unordered_multimap<size_t, SharedTensor> tensors_;
  std::unordered_multimap<size_t, PlacedTensors> lists_;
  std::mutex lists_mutex_;
};

// Places the tensors back to back, starting at `offset`.
std::vector<PlacedTensor> place_tensors(uint64_t offset, std::vector<SharedTensor> tensors);

}  // namespace graftfs
