#include "overlay/model/quant/changes.h"

#include <algorithm>

namespace graftfs {
namespace {

bool declared_alike(const Tensor& left, const Tensor& right) {
  const QuantFormat *one = format_of(left), *other = format_of(right);
  if (one == nullptr || other == nullptr)
    return one == other && left.is_absent() == right.is_absent();
  return one->settings->key == other->settings->key;
}

}  // namespace

QuantChanges::QuantChanges(const TensorSnapshot& before, const Tensors& after,
                           const Architecture& described)
    : now(after), architecture(described), first(before.empty()) {
  auto old = before.begin();
  for (const auto& entry : after) {
    for (; old != before.end() && old->first < entry.first; ++old) departed.push_back(&*old);
    if (old != before.end() && old->first == entry.first) {
      const auto& previous = *old++;
      if (declared_alike(previous.second, entry.second)) continue;
      departed.push_back(&previous);
    }
    if (!entry.second.is_absent()) arrived.push_back(&entry);
  }
  for (; old != before.end(); ++old) departed.push_back(&*old);

  if (std::ranges::none_of(arrived, [](Entry entry) { return is_plain(entry->second); })) return;
  for (const auto& entry : before)
    if (is_plain(entry.second)) origins_.emplace(entry.second.data().get(), &entry);
}

QuantChanges::Entry QuantChanges::origin_of(const Tensor& plain) const {
  const auto found = origins_.find(plain.data().get());
  return found != origins_.end() ? found->second : nullptr;
}

const QuantFormat* format_of(const Tensor& tensor) {
  const Quantized* weight = tensor.is_absent() ? nullptr : tensor.quantized();
  return weight != nullptr ? weight->format.get() : nullptr;
}

bool is_plain(const Tensor& tensor) { return !tensor.is_absent() && tensor.quantized() == nullptr; }

}  // namespace graftfs
