#include "overlay/dialect/ancestry.h"

#include <cstring>

namespace graftfs {
namespace {

// Consecutive numbers of 64 bits. It is read only in whole numbers.
class AddressData final : public Data {
 public:
  AddressData(uint64_t first, uint64_t bytes) : Data({.size = bytes}), first_(first) {}

  void read(uint64_t offset, Bytes out) const override {
    for (size_t at = 0; at < out.size(); at += sizeof(uint64_t)) {
      const uint64_t address = first_ + (offset + at) / sizeof address;
      std::memcpy(&out[at], &address, sizeof address);
    }
  }
  void collect(uint64_t /*offset*/, uint64_t /*length*/, Needs& /*needs*/) const override {}
  std::string origin() const override { return "addresses"; }

 private:
  uint64_t first_;
};

uint64_t address_at(const Tensor& tensor, uint64_t element) {
  uint64_t address = 0;
  tensor.data_ref().read(element * sizeof address, std::as_writable_bytes(std::span(&address, 1)));
  return address;
}

// How many elements lie between two matrices of a tensor, and between two inputs of a matrix.
struct MatrixStrides {
  MatrixStrides(const MatrixSet& set, const Shape& shape)
      : matrix(element_count(shape) / (set.is_apart ? 1 : set.count())),
        input(set.is_transposed ? shape.back() : 1) {}

  uint64_t matrix, input;
};

}  // namespace

const StepBack::Repeated& StepBack::repeated() const {
  if (repeated_) return *repeated_;
  Repeated& result = repeated_.emplace();
  Checkpoint model = step_.before;
  uint64_t next = 0;
  for (const auto& entry : step_.before.tensors) {
    if (entry.second.is_absent()) continue;
    const Shape& shape = entry.second.shape();
    model.tensors.at(entry.first) = {
        Dtype::U64, shape, std::make_shared<AddressData>(next, byte_size(Dtype::U64, shape))};
    result.by_address[next] = &entry;
    next += element_count(shape);
  }
  result.after = step_.repeat(std::move(model));
  return result;
}

// The first and the last input of the matrix's first output must be those of one earlier matrix.
std::optional<MatrixPlace> StepBack::moved_from(MatrixPlace matrix) const {
  const MatrixSet& set = *matrix.set;
  const auto& [name, tensor] = *set.holder(matrix.place);
  const auto moved = repeated().after.find(name);
  if (moved == repeated().after.end() || moved->second.shape() != tensor.shape() ||
      element_count(tensor.shape()) == 0)
    return std::nullopt;
  const bool is_alone = set.is_apart || set.count() == 1;
  const uint64_t columns = set.columns(matrix.place);
  const MatrixStrides own(set, tensor.shape());
  const uint64_t start = is_alone ? 0 : matrix.place * own.matrix;
  const uint64_t first = address_at(moved->second, start),
                 last = address_at(moved->second, start + (columns - 1) * own.input);

  const auto& [base, source] = *std::prev(repeated().by_address.upper_bound(first));
  const MatrixSet& earlier = *before_.locate(source->first, 0).set;
  const MatrixStrides theirs(earlier, source->second.shape());
  MatrixPlace found = before_.locate(source->first, (first - base) / theirs.matrix);
  if (earlier.columns(found.place) != columns || (first - base) / theirs.input % columns != 0 ||
      last != first + (columns - 1) * theirs.input)
    return std::nullopt;
  // The place in a lone matrix is the head that a latent part has of it.
  if (!set.is_apart && is_alone && !earlier.is_apart && earlier.count() == 1)
    found.place = matrix.place;
  return found;
}

std::optional<MatrixPlace> StepBack::parent(MatrixPlace matrix) const {
  const MatrixSet& set = *matrix.set;
  if (set.columns(matrix.place) == 0) return std::nullopt;
  if (step_.effect == Ancestry::Effect::Moves) return moved_from(matrix);
  for (const MatrixSet* earlier : before_.find(set)) {
    const Tensors::value_type* holder = earlier->holder(matrix.place);
    if (holder == nullptr) continue;
    if (step_.effect == Ancestry::Effect::Other
            ? *holder == *set.holder(matrix.place)
            : (set.is_latent_part() && !earlier->has_gguf_name()) ||
                  (earlier->columns(matrix.place) == set.columns(matrix.place) &&
                   earlier->count() == set.count()))
      return MatrixPlace{earlier, matrix.place};
  }
  return std::nullopt;
}

}  // namespace graftfs
