#include "overlay/steps/layers_tensors.h"

#include "base/error.h"
#include "overlay/model/quant/reshape_weights.h"

namespace graftfs {

LayerList::LayerList(Tensors& tensors, std::string prefix) : prefix_(std::move(prefix)) {
  std::erase_if(tensors, [&](const auto& entry) {
    const auto name = cut_at_number(entry.first, [&](auto found) { return found == prefix_; });
    if (!name) return false;
    Layer& layer = layers_[name->number];
    layer.emplace_hint(layer.end(), name->rest, entry.second);
    return true;
  });
}

std::string LayerList::name_of(uint64_t number, std::string_view rest) const {
  return fmt::format("{}.{}{}", prefix_, number, rest);
}

void LayerList::check(const LayerOrder& order) const {
  uint64_t tensor_count = 0;
  for (const uint64_t source : order.sources) {
    const auto layer = layers_.find(source);
    if (layer == layers_.end())
      fail("{} has no layer {}; its layers run from {} to {}", prefix_, source,
           layers_.begin()->first, layers_.rbegin()->first);
    if (source >= order.old_count)
      fail(
          "layer {} lies past the config's count of {}, so it always goes after the last; leave "
          "it out, or set the count first",
          source, order.old_count);
    tensor_count += layer->second.size();
  }
  if (tensor_count > kMaxTensors) fail("the result would have more than {} tensors", kMaxTensors);
}

std::optional<std::string> LayerList::odd_name(uint64_t one, uint64_t other,
                                               const Architecture& architecture) const {
  if (!layers_.contains(one) || !layers_.contains(other)) return std::nullopt;
  constexpr auto kRest = &Layer::value_type::first;
  if (one == other || std::ranges::equal(layers_.at(one), layers_.at(other), {}, kRest, kRest))
    return std::nullopt;
  for (const auto& [holder, rival] : {std::pair{one, other}, {other, one}})
    for (const auto& [rest, tensor] : layers_.at(holder))
      if (!layers_.at(rival).contains(rest) &&
          !architecture.is(name_of(0, rest), Mark::FirstLayerOnly))
        return rest;
  return std::nullopt;
}

std::optional<std::string> LayerList::changed_kind(const LayerOrder& order,
                                                   const Architecture& architecture) const {
  const uint64_t count = order.sources.size(), last = order.old_count - 1;
  // If all layers but the last are alike, its kind goes with being last, and not with its number.
  bool last_is_apart = true;
  for (uint64_t layer = 1; layer < last && last_is_apart; ++layer)
    last_is_apart = !odd_name(0, layer, architecture);
  for (uint64_t number = 0; number < count; ++number) {
    const uint64_t expected = !last_is_apart ? number : number + 1 == count ? last : 0;
    if (expected > last) continue;  // An MTP layer had that number, and has moved on.
    if (const auto rest = odd_name(order.sources[number], expected, architecture))
      return name_of(number, *rest);
  }
  return std::nullopt;
}

void LayerList::put_back(Tensors& tensors, const LayerOrder& order,
                         const Architecture& architecture) const {
  const auto put = [&](uint64_t source, uint64_t number, bool first_only) {
    auto next = tensors.end();
    for (const auto& [rest, tensor] : layers_.at(source))
      if (first_only == (source == 0 && architecture.is(name_of(0, rest), Mark::FirstLayerOnly)))
        next = std::next(add_tensor(tensors, next, name_of(number, rest), tensor));
  };
  const uint64_t count = order.sources.size();
  for (uint64_t number = 0; number < count; ++number) put(order.sources[number], number, false);
  for (auto layer = layers_.lower_bound(order.old_count); layer != layers_.end(); ++layer)
    put(layer->first, layer->first - order.old_count + count, false);
  // What the first layer holds for all of them stays at the front.
  if (layers_.contains(0)) put(0, 0, true);
}

std::vector<std::string> reorder_layer_blocks(Tensors& tensors, const Architecture& architecture,
                                              const LayerOrder& order) {
  std::vector<std::string> names;
  for (auto& entry : tensors) {
    const bool by_rows = architecture.is(entry.first, Mark::ByLayer);
    if (!by_rows && !architecture.is(entry.first, Mark::ByLayerColumns)) continue;
    entry.second = with_context(entry.first, [&] {
      const Shape& shape = entry.second.shape();
      const size_t axis = by_rows ? 0 : shape.size() - 1;
      if (shape.empty() || shape[axis] % order.old_count != 0)
        fail("its shape {} has no block for each of {} layers", shape_text(shape), order.old_count);
      return pick_blocks(entry.second, axis, order.old_count, shape[axis] / order.old_count,
                         order.sources);
    });
    names.push_back(entry.first);
  }
  return names;
}

}  // namespace graftfs
