#include "overlay/model/layout/stacks.h"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <map>

#include "base/error.h"

namespace graftfs {
namespace {

using StackKind = LayerStack::Kind;
// Every prefix that a number follows first in some name, with its highest number.
using LayerPrefixes = std::map<std::string_view, uint64_t>;

LayerPrefixes numbered_prefixes(const Tensors& tensors) {
  LayerPrefixes prefixes;
  for (const auto& entry : tensors)
    if (const auto name = cut_at_layer(entry.first))
      prefixes[name->prefix] = std::max(prefixes[name->prefix], name->number);
  return prefixes;
}

StackKind kind_by_words(std::string_view prefix) {
  if (contains_any(prefix, {"mtp", "nextn"})) return StackKind::Mtp;
  if (contains_any(prefix, {"vision", "visual", "vit.", "image"})) return StackKind::Vision;
  if (contains_any(prefix, {"audio", "speech"})) return StackKind::Audio;
  return contains(prefix, "encoder") ? StackKind::Encoder : StackKind::Decoder;
}

std::string joined_path(std::string_view section, std::string_view key) {
  return fmt::format("{}{}{}", section, section.empty() ? "" : ".", key);
}

std::optional<uint64_t> count_at_path(const Json& config, const std::string& path) {
  const Json* count = find_path(config, path);
  if (count == nullptr) return std::nullopt;
  if (count->is_number_float() || (count->is_string() && parse_unsigned(count->get<std::string>())))
    fail("{} has {} = {}; write it as a whole number", kConfigFile, leaf_of(path), count->dump());
  if (!count->is_number_integer() || *count < 0) return std::nullopt;
  return count->get<uint64_t>();
}

std::vector<std::string> usual_count_keys(const Json& config, std::string_view section,
                                          StackKind kind) {
  const auto present = [&](Words keys) {
    std::vector<std::string> paths;
    for (const std::string_view key : keys)
      if (std::string path = joined_path(section, key); count_at_path(config, path))
        paths.push_back(std::move(path));
    return paths;
  };
  if (kind == StackKind::Mtp) return present({"mtp_num_hidden_layers", "num_nextn_predict_layers"});
  // Beside these, the usual keys count the encoder's layers.
  auto decoder_keys = present({"decoder_layers", "num_decoder_layers"});
  if (kind == StackKind::Decoder && !decoder_keys.empty()) return decoder_keys;
  return present({"num_hidden_layers", "n_layer", "n_layers", "num_layers",
                  "num_transformer_layers", "encoder_layers", "depth"});
}

// What the usual keys say of a stack of this kind.
LayerStack usual_stack(const Json& config, StackKind kind) {
  LayerStack stack{.kind = kind};
  std::vector<std::string> sections{"", "text_config", "language_config", "llm_config"};
  if (kind == StackKind::Vision) sections = {"vision_config"};
  if (kind == StackKind::Audio) sections = {"audio_config"};
  for (const std::string& section : sections) {
    const Json* object = section.empty() ? &config : find_path(config, section);
    if (object == nullptr || !object->is_object()) continue;
    const std::vector<std::string> keys = usual_count_keys(config, section, kind);
    if (!keys.empty() && !stack.declared_count)
      stack.declared_count = count_at_path(config, keys[0]);
    if (!keys.empty() && count_at_path(config, keys[0]) != stack.declared_count) continue;
    stack.sections.push_back(section);
    stack.shares_section |=
        object->contains("decoder_layers") || object->contains("num_decoder_layers");
    std::ranges::copy_if(keys, std::back_inserter(stack.count_keys), [&](const std::string& key) {
      return count_at_path(config, key) == stack.declared_count;
    });
  }
  return stack;
}

// The prefixes that may be the decoder's; with luck, one.
LayerPrefixes decoder_prefixes(LayerPrefixes prefixes, const Json& config) {
  std::erase_if(prefixes, [](const auto& entry) {
    const std::string_view word = leaf_of(entry.first);
    const StackKind kind = kind_by_words(entry.first);
    return !(word == "h" || word.starts_with("layer") || word.starts_with("block")) ||
           (kind != StackKind::Decoder && kind != StackKind::Encoder);
  });
  const auto prefer = [&](const auto& wanted) {
    if (std::ranges::any_of(prefixes, wanted)) std::erase_if(prefixes, std::not_fn(wanted));
  };
  const auto count = usual_stack(config, StackKind::Decoder).declared_count;
  prefer([](const auto& entry) { return kind_by_words(entry.first) == StackKind::Decoder; });
  prefer([](const auto& entry) { return contains(entry.first, "language_model"); });
  prefer([&](const auto& entry) { return entry.second + 1 == count; });
  return prefixes;
}

// A config leaves out a count that has its class's default, which must then be written.
void expect_count(LayerStack& stack, const Json& config) {
  if (stack.declared_count || stack.sections.empty() || stack.kind == StackKind::Mtp) return;
  const std::string& section = stack.sections.back();
  const Json* kinds = find_path(config, joined_path(section, "layers_block_type"));
  if (kinds != nullptr && kinds->is_array())
    stack.declared_count = kinds->size();
  else
    stack.count_keys = {joined_path(section, "num_hidden_layers")};
}

// The table's stacks that the model has, the decoder's first.
std::vector<LayerStack> listed_stacks(const LayerPrefixes& numbered,
                                      const Architecture& architecture) {
  const Json &config = architecture.config(), &listed = architecture.fact("stacks");
  std::vector<LayerStack> stacks;
  for (const auto& item : listed.items()) {
    std::string key = item.key();
    // Older configs of multimodal models have the language model's settings at the top.
    if (key.starts_with("text_config.") && !config.contains("text_config")) key = leaf_of(key);
    const std::string section(parent_of(key));
    LayerStack stack{.sections = {section}, .count_keys = {key}};
    for (const Json& each : item.value()) {
      const std::string prefix = each.get<std::string>();
      const size_t base =
          prefix.starts_with(architecture.base_prefix()) && !numbered.contains(prefix)
              ? architecture.base_prefix().size()
              : 0;
      if (numbered.contains(prefix.substr(base)) &&
          std::ranges::count(stack.prefixes, prefix.substr(base)) == 0)
        stack.prefixes.push_back(prefix.substr(base));
    }
    if (stack.prefixes.empty()) continue;
    if (item.key() != listed.begin().key())
      stack.kind = std::max(kind_by_words(key + stack.prefixes[0]), StackKind::Encoder);
    for (const auto& other : listed.items())
      stack.shares_section |= other.key() != item.key() && parent_of(other.key()) == section;

    stack.declared_count = count_at_path(config, key);
    // Published configs have second names for some counts.
    const std::string synonym = joined_path(section, "num_hidden_layers");
    if (const auto count = count_at_path(config, synonym);
        count && synonym != key && count == stack.declared_count.value_or(*count) &&
        (!stack.shares_section || leaf_of(key) == "encoder_layers")) {
      stack.count_keys.push_back(synonym);
      stack.declared_count = count;
    }
    stacks.push_back(std::move(stack));
  }
  return stacks;
}

}  // namespace

std::optional<LayerStack> find_layer_stack(const Tensors& tensors, const Architecture& architecture,
                                           const std::optional<std::string>& prefix) {
  const Json& config = architecture.config();
  const LayerPrefixes numbered = numbered_prefixes(tensors);
  for (LayerStack& stack : listed_stacks(numbered, architecture))
    if (prefix ? std::ranges::count(stack.prefixes, *prefix) > 0 : stack.kind == StackKind::Decoder)
      return std::move(stack);

  const LayerPrefixes decoders = decoder_prefixes(numbered, config);
  if (!prefix && decoders.size() > 1) return std::nullopt;
  if (!prefix && decoders.empty()) return LayerStack{.prefixes = {""}};
  const std::string name = prefix ? *prefix : std::string(decoders.begin()->first);
  LayerStack stack{.kind = kind_by_words(name)};
  // The config's plain layer count belongs to the decoder, not to some other list of layers.
  if (stack.kind != StackKind::Decoder || decoders.empty() || decoders.contains(name)) {
    stack = usual_stack(config, stack.kind);
    if (architecture.is_described() && architecture.fact("stacks").is_null())
      expect_count(stack, config);
  }
  stack.prefixes = {name};
  return stack;
}

void pin_layer_counts(Json& config, const Tensors& tensors, const Architecture& architecture) {
  const LayerPrefixes numbered = numbered_prefixes(tensors);
  for (const LayerStack& stack : listed_stacks(numbered, architecture))
    if (stack.shares_section && !stack.declared_count)
      make_path(config, stack.count_keys.front()) = numbered.at(stack.prefixes.front()) + 1;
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
