#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <map>
#include <optional>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "base/text.h"
#include "overlay/model/layer_config.h"
#include "overlay/steps/step.h"

namespace graftfs {
namespace {

constexpr uint64_t kMaxOrderedLayers = 100'000;

// Reads "0-15,8-31", or a list of such texts. A range may run backwards.
std::vector<uint64_t> parse_layer_order(const Node& order) {
  std::vector<uint64_t> sources;
  for (const Node& item : order.items()) {
    std::istringstream ranges(item.text());
    for (std::string range; std::getline(ranges, range, ',');) {
      range.erase(0, range.find_first_not_of(' ')).erase(range.find_last_not_of(' ') + 1);
      const size_t dash = range.find('-');
      const auto first = parse_unsigned(range.substr(0, dash));
      const auto last = dash == std::string::npos ? first : parse_unsigned(range.substr(dash + 1));
      if (!first || !last)
        item.refuse("'{}' is not a layer number or range; write an order as \"0-15,8-31\"", range);
      for (uint64_t layer = *first;; layer = layer < *last ? layer + 1 : layer - 1) {
        if (sources.size() == kMaxOrderedLayers)
          item.refuse("an order can have at most {} layers", kMaxOrderedLayers);
        sources.push_back(layer);
        if (layer == *last) break;
      }
    }
  }
  if (sources.empty()) order.refuse("the order names no layer; write it as \"0-15,8-31\"");
  return sources;
}

// A name cut around a number, as "model.layers", 3 and ".mlp.up_proj.weight".
struct LayerName {
  std::string_view prefix;
  uint64_t number;
  std::string_view rest;
};

// Cuts at the first number whose prefix is accepted.
std::optional<LayerName> cut_layer_name(std::string_view name, const auto& accept) {
  for (size_t dot = name.find('.'); dot != name.npos; dot = name.find('.', dot + 1)) {
    const std::string_view digits = name.substr(dot + 1, name.find('.', dot + 1) - dot - 1);
    const auto number = parse_unsigned(digits);
    if (number && accept(name.substr(0, dot)))
      return LayerName{name.substr(0, dot), *number, name.substr(dot + 1 + digits.size())};
  }
  return std::nullopt;
}

// Every prefix that a number follows first in some name, with its highest number.
using LayerPrefixes = std::map<std::string_view, uint64_t>;

LayerPrefixes numbered_prefixes(const Tensors& tensors) {
  LayerPrefixes prefixes;
  for (const auto& entry : tensors)
    if (const auto name = cut_layer_name(entry.first, [](std::string_view) { return true; }))
      prefixes[name->prefix] = std::max(prefixes[name->prefix], name->number);
  return prefixes;
}

// The prefixes that may be the decoder's; with luck, one.
LayerPrefixes decoder_prefixes(LayerPrefixes prefixes, const Json& config) {
  std::erase_if(prefixes, [](const auto& entry) {
    const std::string_view word = entry.first.substr(entry.first.rfind('.') + 1);
    const LayerStack stack = layer_stack_of(entry.first);
    return !(word == "h" || word.starts_with("layer") || word.starts_with("block")) ||
           (stack != LayerStack::Decoder && stack != LayerStack::Encoder);
  });
  const auto prefer = [&](const auto& wanted) {
    if (std::ranges::any_of(prefixes, wanted)) std::erase_if(prefixes, std::not_fn(wanted));
  };
  const auto count = declared_layer_count(config, LayerStack::Decoder);
  prefer([](const auto& entry) { return layer_stack_of(entry.first) == LayerStack::Decoder; });
  prefer([](const auto& entry) { return entry.first.find("language_model") != std::string::npos; });
  prefer([&](const auto& entry) { return entry.second + 1 == count; });
  return prefixes;
}

std::string prefix_choices(const LayerPrefixes& prefixes) {
  constexpr size_t kShown = 6;
  if (prefixes.empty()) return "no tensor's name has a layer number";
  std::vector<std::string_view> shown;
  for (const auto& entry : prefixes)
    if (shown.size() < kShown) shown.push_back(entry.first);
  return fmt::format("set `prefix` to one of {}", fmt::join(shown, ", "));
}

struct LayerTensor {
  std::string rest;
  Tensor tensor;
};

using TensorsByLayer = std::map<uint64_t, std::vector<LayerTensor>>;

// Takes the tensors below `prefix` out of `tensors`.
TensorsByLayer extract_layers(Tensors& tensors, std::string_view prefix) {
  TensorsByLayer layers;
  std::erase_if(tensors, [&](const auto& entry) {
    const auto name = cut_layer_name(entry.first, [&](auto found) { return found == prefix; });
    if (name) layers[name->number].push_back({std::string(name->rest), entry.second});
    return name.has_value();
  });
  return layers;
}

void check_layer_order(const LayerOrder& order, const TensorsByLayer& layers,
                       std::string_view prefix) {
  uint64_t tensor_count = 0;
  for (const uint64_t source : order.sources) {
    const auto layer = layers.find(source);
    if (layer == layers.end())
      fail("{} has no layer {}; its layers run from {} to {}", prefix, source,
           layers.begin()->first, layers.rbegin()->first);
    if (source >= order.old_count)
      fail(
          "layer {} lies past the config's count of {}, so it always goes after the last; leave "
          "it out, or set the count first",
          source, order.old_count);
    tensor_count += layer->second.size();
  }
  if (tensor_count > kMaxTensors) fail("the result would have more than {} tensors", kMaxTensors);
}

void place_layers(Tensors& tensors, const TensorsByLayer& layers, const LayerOrder& order,
                  std::string_view prefix) {
  const auto place = [&](const std::vector<LayerTensor>& layer, uint64_t number) {
    for (const auto& [rest, tensor] : layer)
      add_tensor(tensors, fmt::format("{}.{}{}", prefix, number, rest), tensor);
  };
  const uint64_t count = order.sources.size();
  for (uint64_t number = 0; number < count; ++number)
    place(layers.at(order.sources[number]), number);
  for (auto layer = layers.lower_bound(order.old_count); layer != layers.end(); ++layer)
    place(layer->second, layer->first - order.old_count + count);
}

Checkpoint apply_layers(Checkpoint model, const Node& arguments, StepContext& context) {
  LayerOrder order{parse_layer_order(arguments.at("order"))};
  const Json old_config = model.read_json();

  const LayerPrefixes numbered = numbered_prefixes(model.tensors);
  const LayerPrefixes decoders = decoder_prefixes(numbered, old_config);
  const Node* given = arguments.find("prefix");
  if (given == nullptr && decoders.size() != 1) {
    if (decoders.empty() && context.optional) return model;
    fail("cannot tell which layers are the decoder's; {}", prefix_choices(numbered));
  }
  std::string prefix = given != nullptr ? given->text() : std::string(decoders.begin()->first);
  if (prefix.ends_with('.')) prefix.pop_back();
  const LayerStack stack = layer_stack_of(prefix);
  // The config's plain layer count belongs to the decoder, not to some other list of layers.
  const bool described =
      stack != LayerStack::Decoder || decoders.empty() || decoders.contains(prefix);

  const TensorsByLayer layers = extract_layers(model.tensors, prefix);
  if (layers.empty()) {
    if (context.optional) return model;
    fail("no layer has the prefix '{}'; {}", prefix, prefix_choices(numbered));
  }
  const auto declared = described ? declared_layer_count(old_config, stack) : std::nullopt;
  const uint64_t highest = layers.rbegin()->first;
  order.old_count = declared.value_or(highest + 1);
  if (highest >= kMaxOrderedLayers || order.old_count > kMaxOrderedLayers)
    fail("{} has more than {} layers, which is the limit", prefix, kMaxOrderedLayers);
  order.trailing = std::max(highest + 1, order.old_count) - order.old_count;

  check_layer_order(order, layers, prefix);
  place_layers(model.tensors, layers, order, prefix);
  context.note(fmt::format("{}: {} from {}", prefix, count_of(order.sources.size(), "layer"),
                           order.old_count));
  if (declared) {
    Json config = old_config;
    const LayerRemarks remarks = reorder_layer_settings(config, stack, order);
    for (const std::string& note : remarks.notes) context.note(note);
    for (const std::string& warning : remarks.warnings) context.warn(arguments, warning);
    model.write_json(config);
  } else if (!old_config.empty()) {
    context.note(fmt::format("the config has no layer count for {}, and is unchanged", prefix));
  }
  return model;
}

}  // namespace

Step layers_step() {
  return {"layers",
          "Drops, repeats and reorders layers",
          R"("0-15,8-31")",
          Step::Form::KeysOrShort,
          {{"order", Takes::Texts, kRequired, "the numbers and ranges of the layers to use"},
           {"prefix", Takes::Text, kOptional,
            "the text before the layer number, if not the decoder's"}},
          apply_layers};
}

}  // namespace graftfs
