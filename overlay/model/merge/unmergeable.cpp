#include "overlay/model/merge/unmergeable.h"

namespace graftfs {
namespace {

// Planning reads no more than this of a tensor. Index tables are smaller.
constexpr uint64_t kMostComparedBytes = 64 * kMiB;

std::string_view difference_of(const Tensor& kept, const Tensor* other) {
  if (other == nullptr) return "is missing";
  if (other->quantized() != nullptr || other->dtype() != kept.dtype() ||
      other->shape() != kept.shape())
    return "has another dtype or shape";
  const DataPtr ours = kept.data(), theirs = other->data();
  if (ours->traits().digest == theirs->traits().digest) return {};
  if (ours->size() > kMostComparedBytes) return "may differ";
  return read_all(*ours) == read_all(*theirs) ? "" : "differs";
}

}  // namespace

void report_adapter_factor(std::string_view name, Diagnostics& diagnostics) {
  diagnostics.report(code::kAdapterFactors,
                     "'{}' is a factor of an adapter, and a sum of factors is not the sum of the "
                     "adapters; merge each into the base instead, with two `lora` steps that have "
                     "a `scale`, or as BASE+ADAPTER in a mergekit config",
                     name);
}

bool holds_whole_numbers(Dtype dtype) {
  const char kind = dtype_name(dtype).front();
  return dtype == Dtype::BOOL || kind == 'I' || kind == 'U';
}

void WholeNumbers::compare(const std::string& name, const Tensor& kept, const Tensor* other,
                           std::string_view label) {
  // A single number is a counter, such as that of a batch norm.
  if (has_reported_ || element_count(kept.shape()) <= 1 || layout_.is(name, Mark::Buffer)) return;
  const std::string_view difference = difference_of(kept, other);
  if (difference.empty()) return;
  has_reported_ = true;
  diagnostics_.report(code::kBrokenResult,
                      "'{}' {} in {}, but it holds whole numbers, which cannot be merged; if the "
                      "models are quantized, start from the unquantized ones",
                      name, difference, label);
}

}  // namespace graftfs
