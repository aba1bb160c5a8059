#include "overlay/tensor/tensor.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"

namespace graftfs {

struct Tensor::Body {
  Dtype dtype = Dtype::U8;
  bool is_listed = false;  // Whether this is a ListedBody.
  Shape shape;
  DataPtr data;
  std::unique_ptr<const Quantized> quantized;
};

// That of a tensor which a source names. The others, up to millions, are spared these fields.
struct Tensor::ListedBody : Body {
  std::shared_ptr<const Shard> shard;
  std::string text;  // Its name in `shard`, or why it is absent.
};

Tensor::Tensor(Dtype dtype, Shape shape, DataPtr data) {
  if (shape.size() > kMaxRank) fail("a tensor may have at most {} axes", kMaxRank);
  if (byte_size(dtype, shape) != data->size())
    fail("{} is not the size of {} {}", data->origin(), dtype_name(dtype), shape_text(shape));
  body_ = std::make_shared<Body>(Body{dtype, false, std::move(shape), std::move(data)});
}

Tensor::Tensor(Dtype dtype, Shape shape, Quantized quantized)
    : body_(std::make_shared<Body>(Body{dtype, false, std::move(shape), nullptr,
                                        std::make_unique<Quantized>(std::move(quantized))})) {}

Tensor Tensor::stored(std::shared_ptr<const Shard> shard, HeaderEntry entry, uint64_t data_start) {
  DataPtr data =
      source_data(shard->file, data_start + entry.begin, entry.end - entry.begin, entry.name);
  return Tensor(std::make_shared<ListedBody>(
      ListedBody{{entry.dtype, true, std::move(entry.shape), std::move(data)},
                 std::move(shard),
                 std::move(entry.name)}));
}

Tensor Tensor::absent(std::string reason) {
  return Tensor(
      std::make_shared<ListedBody>(ListedBody{{.is_listed = true}, nullptr, std::move(reason)}));
}

bool Tensor::is_absent() const { return !body_->data && !body_->quantized; }

const Tensor::Body& Tensor::present() const {
  if (is_absent()) throw Error(static_cast<const ListedBody&>(*body_).text);
  return *body_;
}

Dtype Tensor::dtype() const { return present().dtype; }

const Shape& Tensor::shape() const { return present().shape; }

const DataPtr& Tensor::data() const {
  if (const Quantized* unit = quantized()) {
    fail("{} is a quantized weight; put a `dequantize` step before this one",
         unit->parts.front().tensor.data()->origin());
  }
  return present().data;
}

const Quantized* Tensor::quantized() const { return body_->quantized.get(); }

const Shard* Tensor::shard_holding(std::string_view name) const {
  if (!body_->is_listed) return nullptr;
  const auto& listed = static_cast<const ListedBody&>(*body_);
  return listed.text == name ? listed.shard.get() : nullptr;
}

std::string_view module_of(std::string_view name) {
  constexpr std::string_view suffix = ".weight";
  return name.ends_with(suffix) ? name.substr(0, name.size() - suffix.size()) : name;
}

std::vector<NamedTensor> stored_tensors(const Tensors& tensors) {
  std::vector<NamedTensor> stored;
  stored.reserve(tensors.size());
  for (const auto& [name, tensor] : tensors) {
    const Quantized* unit = tensor.quantized();
    if (unit == nullptr) {
      stored.push_back({name, tensor});
      continue;
    }
    for (const QuantizedPart& part : unit->parts)
      stored.push_back({fmt::format("{}{}", module_of(name), part.suffix), part.tensor});
  }
  // Nearly sorted already, which suits a merge sort.
  std::ranges::stable_sort(stored, {}, &NamedTensor::name);
  const auto twin = std::ranges::adjacent_find(stored, {}, &NamedTensor::name);
  if (twin != stored.end())
    fail("two tensors would be called '{}', one of them part of a quantized weight", twin->name);
  return stored;
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): try_emplace moves it.
void add_tensor(Tensors& tensors, std::string name, Tensor tensor) {
  if (name.empty() || name == "__metadata__" || name.size() > kMaxNameBytes || !is_utf8(name))
    fail("a tensor cannot be called '{:.200}'", name);
  if (tensors.size() >= kMaxTensors) fail("more than {}", count_of(kMaxTensors, "tensor"));
  const Quantized* unit = tensor.quantized();
  if (unit != nullptr && unit->parts.front().suffix.starts_with('.') && module_of(name) == name)
    fail("'{}' is a quantized weight, so its name must end in '.weight'", name);
  const auto [place, is_new] = tensors.try_emplace(std::move(name), std::move(tensor));
  if (!is_new) fail("two tensors would be called '{}'", place->first);
}

}  // namespace graftfs
