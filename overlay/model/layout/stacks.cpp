#include "overlay/model/layout/stacks.h"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <map>

#include "base/error.h"
#include "overlay/model/names.h"

namespace graftfs {
namespace {

// Maps each prefix that comes before a name's first number to its highest number.
using LayerPrefixes = std::map<std::string_view, uint64_t>;

LayerPrefixes numbered_prefixes(const Tensors& tensors) {
  LayerPrefixes prefixes;
  for (const auto& entry : tensors)
    if (const auto name = cut_at_layer(entry.first))
      prefixes[name->prefix] = std::max(prefixes[name->prefix], name->number);
  return prefixes;
}

std::optional<uint64_t> count_at_path(const Json& config, const std::string& path) {
  const Json* count = find_path(config, path);
  if (count == nullptr) return std::nullopt;
  if (count->is_number_float() || (count->is_string() && parse_unsigned(count->get<std::string>())))
    fail("{} has {} = {}; write it as a whole number", kConfigFile, leaf_of(path), count->dump());
  if (!count->is_number_integer() || *count < 0) return std::nullopt;
  return count->get<uint64_t>();
}

Names count_keys_in(const ModelLayout& layout, std::string_view section,
                    std::initializer_list<Setting> settings) {
  Names paths;
  for (const Setting setting : settings)
    for (const std::string& key : layout.keys(setting))
      if (std::string path = Declared::path_in(section, key); count_at_path(layout.config(), path))
        paths.push_back(std::move(path));
  return paths;
}

Names usual_count_keys(const ModelLayout& layout, std::string_view section, Part kind) {
  if (kind == Part::Mtp) return count_keys_in(layout, section, {Setting::MtpLayers});
  // If a config has decoder keys, its usual keys count the encoder's layers.
  Names decoder_keys = count_keys_in(layout, section, {Setting::DecoderLayers});
  if (kind == Part::Decoder && !decoder_keys.empty()) return decoder_keys;
  return count_keys_in(layout, section,
                       {Setting::Layers, Setting::EncoderLayers, Setting::TowerLayers});
}

// Describes a stack of this kind from the config's usual keys.
LayerStack usual_stack(const ModelLayout& layout, Part kind) {
  const Json& config = layout.config();
  LayerStack stack{.kind = kind};
  Names sections = language_sections(config);
  if (kind == Part::Vision) sections = {"vision_config"};
  if (kind == Part::Audio) sections = {"audio_config"};
  if (kind == Part::OtherTower) sections = {};
  for (const std::string& section : sections) {
    const Json& object = section_at(config, section);
    if (!object.is_object()) continue;
    const Names keys = usual_count_keys(layout, section, kind);
    if (!keys.empty() && !stack.declared_count)
      stack.declared_count = count_at_path(config, keys[0]);
    if (!keys.empty() && count_at_path(config, keys[0]) != stack.declared_count) continue;
    stack.sections.push_back(section);
    for (const std::string& key : layout.keys(Setting::DecoderLayers))
      stack.shares_section |= object.contains(key);
    std::ranges::copy_if(keys, std::back_inserter(stack.count_keys), [&](const std::string& key) {
      return count_at_path(config, key) == stack.declared_count;
    });
  }
  return stack;
}

// Narrows the prefixes to the ones that may be the decoder's. Usually one remains.
LayerPrefixes decoder_prefixes(LayerPrefixes prefixes, const ModelLayout& layout) {
  std::erase_if(prefixes, [&](const auto& entry) {
    const std::string_view word = leaf_of(entry.first);
    return !(word == "h" || word.starts_with("layer") || word.starts_with("block")) ||
           is_beside_language_model(layout.part_of_stack(entry.first));
  });
  const auto prefer = [&](const auto& wanted) {
    if (std::ranges::any_of(prefixes, wanted)) std::erase_if(prefixes, std::not_fn(wanted));
  };
  const auto count = usual_stack(layout, Part::Decoder).declared_count;
  prefer([&](const auto& entry) { return layout.part_of_stack(entry.first) == Part::Decoder; });
  prefer([](const auto& entry) { return contains(entry.first, "language_model"); });
  prefer([&](const auto& entry) { return entry.second + 1 == count; });
  return prefixes;
}

// A config leaves out a count that has its class's default, which must then be written.
void expect_count(LayerStack& stack, const ModelLayout& layout) {
  if (stack.declared_count || stack.sections.empty() || stack.kind == Part::Mtp) return;
  const std::string& section = stack.sections.back();
  const Json* kinds = find_path(section_at(layout.config(), section), "layers_block_type");
  if (kinds != nullptr && kinds->is_array())
    stack.declared_count = kinds->size();
  else
    stack.count_keys = {Declared::path_in(section, layout.keys(Setting::Layers).front())};
}

// Returns the table's stacks that the model has, the decoder's first.
std::vector<LayerStack> listed_stacks(const LayerPrefixes& numbered, const ModelLayout& layout) {
  const Json& config = layout.config();
  const auto& listed = layout.family().stacks;
  std::vector<LayerStack> stacks;
  for (const auto& [listed_key, prefixes] : listed) {
    std::string key = listed_key;
    // Older configs of multimodal models have the language model's settings at the top.
    if (key.starts_with("text_config.") && !config.contains("text_config")) key = leaf_of(key);
    const std::string section(parent_of(key));
    LayerStack stack{.sections = {section}, .count_keys = {key}};
    for (const std::string& whole : prefixes) {
      const std::string_view prefix =
          numbered.contains(whole) ? whole : layout.names().without_prefix(whole);
      if (numbered.contains(prefix) && std::ranges::count(stack.prefixes, prefix) == 0)
        stack.prefixes.emplace_back(prefix);
    }
    if (stack.prefixes.empty()) continue;
    if (listed_key != listed.front().first)
      stack.kind = std::max(layout.part_of_stack(key + "." + stack.prefixes[0]), Part::Encoder);
    for (const auto& other : listed)
      stack.shares_section |= other.first != listed_key && parent_of(other.first) == section;

    stack.declared_count = count_at_path(config, key);
    // Published configs have second names for some counts.
    const std::string synonym = Declared::path_in(section, layout.keys(Setting::Layers).front());
    if (const auto count = count_at_path(config, synonym);
        count && synonym != key && count == stack.declared_count.value_or(*count) &&
        (!stack.shares_section || leaf_of(key) == layout.keys(Setting::EncoderLayers).front())) {
      stack.count_keys.push_back(synonym);
      stack.declared_count = count;
    }
    stacks.push_back(std::move(stack));
  }
  return stacks;
}

}  // namespace

std::optional<LayerStack> find_layer_stack(const Tensors& tensors, const ModelLayout& layout,
                                           const std::optional<std::string>& prefix) {
  const LayerPrefixes numbered = numbered_prefixes(tensors);
  const std::vector<LayerStack> listed = listed_stacks(numbered, layout);
  std::map<std::string, uint64_t> implied;
  for (const LayerStack& stack : listed)
    if (stack.shares_section && !stack.declared_count)
      implied[stack.count_keys.front()] = numbered.at(stack.prefixes.front()) + 1;
  for (LayerStack stack : listed) {
    stack.implied_counts = implied;
    if (prefix ? std::ranges::count(stack.prefixes, *prefix) > 0 : stack.kind == Part::Decoder)
      return stack;
  }

  const LayerPrefixes decoders = decoder_prefixes(numbered, layout);
  if (!prefix && decoders.size() > 1) return std::nullopt;
  if (!prefix && decoders.empty()) return LayerStack{.prefixes = {""}};
  const std::string name = prefix ? *prefix : std::string(decoders.begin()->first);
  LayerStack stack{.kind = layout.part_of_stack(name)};
  // The config's plain layer count belongs to the decoder, not to some other list of layers.
  if (stack.kind != Part::Decoder || decoders.empty() || decoders.contains(name)) {
    stack = usual_stack(layout, stack.kind);
    if (layout.is_described() && layout.family().stacks.empty()) expect_count(stack, layout);
  }
  stack.prefixes = {name};
  stack.implied_counts = std::move(implied);
  return stack;
}

std::string prefix_choices(const Tensors& tensors) {
  constexpr size_t kShown = 6;
  std::vector<std::string_view> shown;
  for (const auto& entry : numbered_prefixes(tensors))
    if (shown.size() < kShown) shown.push_back(entry.first);
  if (shown.empty()) return "no tensor's name has a layer number";
  return fmt::format("set `prefix` to one of {}", fmt::join(shown, ", "));
}

}  // namespace graftfs
