#include "overlay/container/tensor_pool.h"

#include <algorithm>

#include "base/error.h"

namespace graftfs {
namespace {

size_t mixed_hash(size_t hash, const void* address) {
  return (hash ^ std::hash<const void*>()(address)) * 0x9e37'79b9'7f4a'7c15;
}

// Returns the pooled value that has this hash and `matches`. If there is none, `make` adds it.
auto find_or_add(auto& pool, size_t hash, const auto& matches, const auto& make) {
  for (auto found = pool.find(hash); found != pool.end() && found->first == hash; ++found)
    if (matches(found->second)) return found->second;
  return pool.emplace(hash, make())->second;
}

}  // namespace

PlacedTensors::PlacedTensors(std::vector<PlacedTensor> tensors)
    : owner_(std::make_shared<std::vector<PlacedTensor>>(std::move(tensors))) {
  span::operator=(*owner_);
}

SharedTensor TensorPool::share(std::string name, const Tensor& tensor) {
  const auto make = [&]() -> SharedTensor {
    return std::make_shared<NamedTensor>(NamedTensor{std::move(name), tensor});
  };
  if (!shares_) return make();
  const void* body = tensor.quantized();
  if (body == nullptr) body = &tensor.data_ref();
  return find_or_add(
      tensors_, mixed_hash(std::hash<std::string>()(name), body),
      [&](const SharedTensor& known) { return known->tensor == tensor && known->name == name; },
      make);
}

PlacedTensors TensorPool::share(std::vector<PlacedTensor> tensors) {
  if (!shares_) return PlacedTensors(std::move(tensors));
  size_t hash = 0;
  for (const PlacedTensor& entry : tensors) hash = mixed_hash(hash, entry.named.get());
  const std::lock_guard lock(lists_mutex_);
  return find_or_add(
      lists_, hash, [&](const PlacedTensors& known) { return std::ranges::equal(known, tensors); },
      [&] { return PlacedTensors(std::move(tensors)); });
}

// Each entry is freed as it is taken, so that its memory serves the result.
std::vector<SharedTensor> TensorPool::as_stored(Tensors tensors) {
  std::vector<SharedTensor> stored;
  stored.reserve(tensors.size());
  bool is_in_order = true;
  const auto add = [&](std::string name, const Tensor& tensor) {
    is_in_order = is_in_order && (stored.empty() || stored.back()->name < name);
    stored.push_back(share(std::move(name), tensor));
  };
  while (!tensors.empty()) {
    const auto entry = tensors.extract(tensors.begin());
    const Quantized* weight = entry.mapped().quantized();
    if (weight == nullptr) {
      add(std::move(entry.key()), entry.mapped());
      continue;
    }
    const std::string_view module = module_of(entry.key());
    for (const QuantizedPart& part : weight->parts) {
      std::string name;
      name.reserve(module.size() + part.suffix.size());
      add(std::move(name.append(module).append(part.suffix)), part.tensor);
    }
  }
  if (is_in_order) return stored;
  // The list is nearly sorted already, which suits a merge sort.
  std::ranges::stable_sort(stored, {}, &NamedTensor::name);
  const auto twin = std::ranges::adjacent_find(stored, {}, &NamedTensor::name);
  if (twin != stored.end())
    fail("two tensors would be called '{}', one of them part of a quantized weight", (*twin)->name);
  return stored;
}

std::vector<PlacedTensor> place_tensors(uint64_t offset, std::vector<SharedTensor> tensors) {
  std::vector<PlacedTensor> placed;
  placed.reserve(tensors.size());
  for (SharedTensor& entry : tensors)
    offset = placed.emplace_back(PlacedTensor{std::move(entry), offset}).end();
  return placed;
}

}  // namespace graftfs
