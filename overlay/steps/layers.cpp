#include <algorithm>
#include <set>

#include "overlay/dialect/gguf/stack.h"
#include "overlay/recipe/numbers.h"
#include "overlay/steps/layers_tensors.h"
#include "overlay/steps/step.h"

namespace graftfs {
namespace {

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
void move_other_lists(Tensors& tensors, const Architecture& architecture, const LayerStack& stack,
                      const LayerOrder& order) {
  for (size_t place = 1; place < stack.prefixes.size(); ++place) {
    const LayerList list(tensors, stack.prefixes[place]);
    if (list.length() != order.old_count)
      fail("{} depends on the count of layers, but has {} entries for {}, so they cannot follow",
           list.prefix(), list.length(), count_of(order.old_count, "layer"));
    list.check(order);
    list.put_back(tensors, order, architecture);
  }
}

void follow_in_settings(Checkpoint& model, const Architecture& architecture,
                        const LayerStack& stack, const LayerList& list, const LayerOrder& order,
                        const Node& where, StepContext& context) {
  const LayerRemarks remarks = reorder_layer_settings(model, architecture, stack, order);
  for (const std::string& note : remarks.notes) context.note(note);
  for (const std::string& warning : remarks.warnings) context.warn(where, warning);
  if (!remarks.kinds_followed && remarks.warnings.empty())
    if (const auto name = list.changed_kind(order, architecture))
      context.advise(where, fmt::format("the layers are of several kinds, and no setting follows "
                                        "the new order, so loaders will be wrong about {}",
                                        *name));
  if (const Json& number = architecture.fact("depends_on_depth");
      number.is_string() && stack.kind == LayerStack::Kind::Decoder)
    context.advise(where, fmt::format("each layer works out its {} from its place or the count of "
                                      "layers, so those that are kept will compute differently",
                                      number.get<std::string>()));
}

Checkpoint reorder_gguf_blocks(Checkpoint model, const Node& arguments, StepContext& context) {
  if (const Node* prefix = arguments.find("prefix"))
    prefix->refuse("the layers of GGUF are its blocks, so it takes no `prefix`");
  const uint64_t count = model.gguf->count("block_count"), heads = model.gguf->count(kMtpBlocksKey);
  if (count <= heads || count > kMaxListedNumbers)
    fail("{} must give from 1 to {} layers", model.gguf->own_key("block_count"), kMaxListedNumbers);
  const LayerList list(model.tensors, std::string(kBlockPrefix));
  if (list.length() == 0) fail("the model has no blocks");
  const LayerOrder order{layer_sources(arguments, count - heads), count - heads, heads};
  list.check(order);
  list.put_back(model.tensors, order, Architecture(model));
  context.note(fmt::format("{}: {} from {}", list.prefix(), count_of(order.sources.size(), "layer"),
                           order.old_count));
  if (!reorder_block_keys(model, order))
    context.advise(arguments, fmt::format("graftfs does not know the architecture '{:.100}', and "
                                          "guessed that llama.cpp works nothing out from "
                                          "a layer's number, such as which have a sliding window",
                                          model.gguf->architecture()));
  return model;
}

Checkpoint apply_layers(Checkpoint model, const Node& arguments, StepContext& context) {
  if ((arguments.find("order") != nullptr) == (arguments.find("drop") != nullptr))
    arguments.refuse("layers takes either `order` or `drop`, as in `layers: \"0-15,8-31\"`");
  if (model.gguf) return reorder_gguf_blocks(std::move(model), arguments, context);
  Json config = model.read_json();
  const Architecture architecture(model);
  std::optional<std::string> prefix;
  if (const Node* given = arguments.find("prefix")) prefix = given->text();
  if (prefix && prefix->ends_with('.')) prefix->pop_back();

  const auto stack = find_layer_stack(model.tensors, architecture, prefix);
  if (!stack) fail("cannot tell which layers are the decoder's; {}", prefix_choices(model.tensors));
  pin_layer_counts(config, model.tensors, architecture);
  const LayerList list(model.tensors, stack->prefixes.front());
  if (list.length() == 0) {
    if (context.optional) return model;
    const std::string choices = prefix_choices(model.tensors);
    if (!prefix) fail("cannot tell which layers are the decoder's; {}", choices);
    fail("no layer has the prefix '{}'; {}", list.prefix(), choices);
  }

  if (architecture.has("counts_otherwise") && stack->kind == LayerStack::Kind::Decoder)
    fail("this family's config does not count the layers of {} one by one, so it cannot follow",
         list.prefix());
  LayerOrder order{.old_count = stack->declared_count.value_or(list.length())};
  if (std::max(list.length() - 1, order.old_count) > kMaxListedNumbers)
    fail("{} has more than {} layers, which is the limit", list.prefix(), kMaxListedNumbers);
  order.trailing = std::max(list.length(), order.old_count) - order.old_count;
  order.sources = layer_sources(arguments, order.old_count);
  list.check(order);
  if (!prefix || stack->kind == LayerStack::Kind::Decoder)
    for (const std::string& name : reorder_layer_blocks(model.tensors, architecture, order))
      context.note(name + " follows the new order");
  list.put_back(model.tensors, order, architecture);
  move_other_lists(model.tensors, architecture, *stack, order);
  context.note(fmt::format("{}: {} from {}", list.prefix(), count_of(order.sources.size(), "layer"),
                           order.old_count));

  if (config.empty()) return model;
  if (const auto guess = architecture.guess("only the usual settings depend on a layer's number"))
    context.advise(arguments, *guess);
  if (!stack->declared_count && stack->count_keys.empty()) {
    context.note(
        fmt::format("the config has no layer count for {}, and is unchanged", list.prefix()));
    return model;
  }
  model.write_json(config);
  follow_in_settings(model, architecture, *stack, list, order, arguments, context);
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
          apply_layers,
          Step::Gguf::Works};
}

}  // namespace graftfs
