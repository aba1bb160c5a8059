#include <algorithm>
#include <map>
#include <set>

#include "base/error.h"
#include "overlay/dialect/dialect.h"
#include "overlay/model/names.h"
#include "overlay/model/quant/reshape_weights.h"
#include "overlay/steps/step.h"

namespace graftfs {
namespace {

// Holds the tensors of one numbered list while they are out of their model.
class LayerList {
 public:
  // Moves the tensors with this prefix out of `tensors`.
  LayerList(Tensors& tensors, std::string prefix);

  const std::string& prefix() const { return prefix_; }
  // Returns one more than the highest layer number, or 0.
  uint64_t length() const { return layers_.empty() ? 0 : layers_.rbegin()->first + 1; }
  // Throws unless it has every layer of the order.
  void check(const LayerOrder& order) const;
  // Names a tensor that only one of the old and the new layer at some number has.
  std::optional<std::string> changed_kind(const LayerOrder& order, const ModelLayout& layout) const;
  void put_back(Tensors& tensors, const LayerOrder& order, const ModelLayout& layout) const;

 private:
  using Layer = std::map<std::string, Tensor>;  // By what follows the number.

  std::string name_of(uint64_t number, std::string_view rest) const;
  // Finds a tensor that only one of two layers has, and returns its name after the number.
  std::optional<std::string> odd_name(uint64_t one, uint64_t other,
                                      const ModelLayout& layout) const;

  std::string prefix_;
  std::map<uint64_t, Layer> layers_;
};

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
                                               const ModelLayout& layout) const {
  if (!layers_.contains(one) || !layers_.contains(other)) return std::nullopt;
  constexpr auto kRest = &Layer::value_type::first;
  if (one == other || std::ranges::equal(layers_.at(one), layers_.at(other), {}, kRest, kRest))
    return std::nullopt;
  for (const auto& [holder, rival] : {std::pair{one, other}, {other, one}})
    for (const auto& [rest, tensor] : layers_.at(holder))
      if (!layers_.at(rival).contains(rest) && !layout.is(name_of(0, rest), Mark::FirstLayerOnly))
        return rest;
  return std::nullopt;
}

std::optional<std::string> LayerList::changed_kind(const LayerOrder& order,
                                                   const ModelLayout& layout) const {
  const uint64_t count = order.sources.size(), last = order.old_count - 1;
  // If all layers but the last are alike, its kind goes with being last, and not with its number.
  bool last_is_apart = true;
  for (uint64_t layer = 1; layer < last && last_is_apart; ++layer)
    last_is_apart = !odd_name(0, layer, layout);
  for (uint64_t number = 0; number < count; ++number) {
    const uint64_t expected = !last_is_apart ? number : number + 1 == count ? last : 0;
    if (expected > last) continue;  // An MTP layer had that number, and has moved on.
    if (const auto rest = odd_name(order.sources[number], expected, layout))
      return name_of(number, *rest);
  }
  return std::nullopt;
}

void LayerList::put_back(Tensors& tensors, const LayerOrder& order,
                         const ModelLayout& layout) const {
  const auto put = [&](uint64_t source, uint64_t number, bool first_only) {
    auto next = tensors.end();
    for (const auto& [rest, tensor] : layers_.at(source))
      if (first_only == (source == 0 && layout.is(name_of(0, rest), Mark::FirstLayerOnly)))
        next = std::next(add_tensor(tensors, next, name_of(number, rest), tensor));
  };
  const uint64_t count = order.sources.size();
  for (uint64_t number = 0; number < count; ++number) put(order.sources[number], number, false);
  for (auto layer = layers_.lower_bound(order.old_count); layer != layers_.end(); ++layer)
    put(layer->first, layer->first - order.old_count + count, false);
  // Tensors that the first layer holds for all layers stay in layer 0.
  if (layers_.contains(0)) put(0, 0, true);
}

// Reorders the tensors outside the stack that have a block for each layer, and returns their names.
std::vector<std::string> reorder_layer_blocks(Tensors& tensors, const ModelLayout& layout,
                                              const LayerOrder& order) {
  std::vector<std::string> names;
  for (auto& entry : tensors) {
    const bool by_rows = layout.is(entry.first, Mark::ByLayer);
    if (!by_rows && !layout.is(entry.first, Mark::ByLayerColumns)) continue;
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

std::vector<uint64_t> layer_sources(const Node& arguments, uint64_t count) {
  if (const Node* order = arguments.find("order")) return numbers_of(*order, count, "layer");
  const Node& drop = arguments.at("drop");
  const std::vector<uint64_t> listed = numbers_of(drop, count, "layer");
  const std::set<uint64_t> dropped(listed.begin(), listed.end());
  if (*dropped.rbegin() >= count)
    drop.refuse("there is no layer {} to drop; the layers run from 0 to {}", *dropped.rbegin(),
                count - 1);
  std::vector<uint64_t> sources;
  for (uint64_t layer = 0; layer < count; ++layer)
    if (!dropped.contains(layer)) sources.push_back(layer);
  if (sources.empty()) drop.refuse("that would drop every layer");
  return sources;
}

// Moves the lists that belong to the same layers as the first.
void move_other_lists(Tensors& tensors, const ModelLayout& layout, const LayerStack& stack,
                      const LayerOrder& order) {
  for (size_t place = 1; place < stack.prefixes.size(); ++place) {
    const LayerList list(tensors, stack.prefixes[place]);
    if (list.length() != order.old_count)
      fail("{} depends on the count of layers, but has {} entries for {}, so they cannot follow",
           list.prefix(), list.length(), count_of(order.old_count, "layer"));
    list.check(order);
    list.put_back(tensors, order, layout);
  }
}

Checkpoint apply_layers(Checkpoint model, const Node& arguments, StepContext& context) {
  if ((arguments.find("order") != nullptr) == (arguments.find("drop") != nullptr))
    arguments.refuse("layers takes either `order` or `drop`, as in `layers: \"0-15,8-31\"`");
  const ModelLayout layout(model);
  std::optional<std::string> prefix;
  if (const Node* given = arguments.find("prefix")) prefix = given->text();
  if (prefix && prefix->ends_with('.')) prefix->pop_back();

  const auto stack = model.dialect->find_stack(model, layout, prefix);
  const auto refuse_stack = [&] {
    fail(step_key("prefix"), "{}; {}",
         prefix ? fmt::format("no layer has the prefix '{}'", *prefix)
                : "cannot tell which layers are the decoder's",
         prefix_choices(model.tensors));
  };
  if (!stack) refuse_stack();
  const LayerList list(model.tensors, stack->prefixes.front());
  if (list.length() == 0 && context.optional) return model;
  if (list.length() == 0) refuse_stack();

  if (layout.has(Trait::CountsOtherwise) && stack->kind == Part::Decoder)
    fail("this family's config does not count the layers of {} one by one, so it cannot follow",
         list.prefix());
  LayerOrder order{.old_count = stack->declared_count.value_or(list.length())};
  if (std::max(list.length() - 1, order.old_count) > kMaxListedNumbers)
    fail("{} has more than {} layers, which is the limit", list.prefix(), kMaxListedNumbers);
  order.trailing = std::max(list.length(), order.old_count) - order.old_count;
  order.sources = layer_sources(arguments, order.old_count);
  list.check(order);
  if (!prefix || stack->kind == Part::Decoder)
    for (const std::string& name : reorder_layer_blocks(model.tensors, layout, order))
      context.report(code::kStepNote, "{} follows the new order", name);
  list.put_back(model.tensors, order, layout);
  move_other_lists(model.tensors, layout, *stack, order);
  context.report(code::kStepNote, "{}: {} from {}", list.prefix(),
                 count_of(order.sources.size(), "layer"), order.old_count);

  if (!model.dialect->follow_layers(model, layout, *stack, order, context))
    if (const auto name = list.changed_kind(order, layout))
      context
          .report(code::kBrokenResult,
                  "the layers are of several kinds, and no setting follows the new order, so "
                  "loaders will be wrong about {}",
                  *name)
          .settings.emplace();
  return model;
}

}  // namespace

Step layers_step() {
  return {"layers",
          "Drops, repeats and reorders layers",
          R"("0-15,8-31")",
          Step::Form::KeysOrShort,
          {{"order", Takes::Texts, kOptional, "the numbers and ranges of the layers to use"},
           {"drop", Takes::Texts, kOptional, "instead, the layers to leave out"},
           {"prefix", Takes::Text, kOptional,
            "the text before the layer number, if not the decoder's"}},
          apply_layers};
}

}  // namespace graftfs
