#include <algorithm>
#include <array>
#include <map>
#include <unordered_set>

#include "base/error.h"
#include "overlay/model/quant/config_update.h"
#include "overlay/model/quant/loader_limits.h"

namespace graftfs {
namespace {

bool declared_alike(const Tensor& left, const Tensor& right) {
  const QuantFormat *one = format_of(left), *other = format_of(right);
  if (one == nullptr || other == nullptr)
    return one == other && left.is_absent() == right.is_absent();
  return one->settings->key == other->settings->key;
}

bool has_layer_settings(const Declaration& declaration) {
  return declaration.method == QuantMethod::Mlx || declaration.method == QuantMethod::Gptq ||
         declaration.method == QuantMethod::AutoRound ||
         declaration.method == QuantMethod::CompressedTensors ||
         (declaration.method == QuantMethod::ModelOpt &&
          value_at(modelopt_settings(declaration), "quantized_layers").is_object());
}

bool same_method(const Declaration& left, const Declaration& right) {
  return left.method == right.method && left.layout == right.layout &&
         (left.method != QuantMethod::Other || left.name == right.name);
}

bool one_config_can_hold(const QuantFormat& left, const QuantFormat& right) {
  // Not every loader takes `desc_act` from a rule.
  const auto order = [](const QuantFormat& format) {
    return format.declaration->setting("desc_act") == true;
  };
  return same_method(*left.declaration, *right.declaration) && order(left) == order(right) &&
         (left.settings->key == right.settings->key || has_layer_settings(*left.declaration) ||
          has_layer_settings(*right.declaration));
}

std::string described_method(const QuantFormat& format) {
  constexpr std::array<std::string_view, 6> kLayouts{"",
                                                     "gemm",
                                                     "zeros as they are",
                                                     "zeros less one",
                                                     "zeros of an early GPTQModel",
                                                     "zeros of a late GPTQModel"};
  if (const ColumnLayout layout = format.declaration->layout; layout != ColumnLayout::None)
    return fmt::format("{}, {}, {}", format.declaration->name,
                       kLayouts.at(static_cast<size_t>(layout)), format.settings->key);
  return fmt::format("{}, {}", format.declaration->name,
                     has_layer_settings(*format.declaration) || format.settings->key.empty()
                         ? format.name
                         : format.settings->key);
}

// Returns the format of a weight whose method is known, or null. Throws unless all such weights can
// share a config.
const QuantFormat* leading_format(const Tensors& tensors) {
  const QuantFormat *leader = nullptr, *last = nullptr;
  std::string_view leader_name;
  for (const auto& [name, tensor] : tensors) {
    const QuantFormat* format = format_of(tensor);
    if (format == nullptr || format == last ||
        format->declaration->method == QuantMethod::Undeclared)
      continue;
    last = format;
    if (leader != nullptr && !one_config_can_hold(*leader, *format))
      fail("no loader reads a model that mixes {} ({}) with {} ({}); {}", leader_name,
           described_method(*leader), name, described_method(*format),
           leader->problem.empty() && format->problem.empty() ? "`dequantize` one of them first"
           : leader->problem.empty()                          ? "`dequantize` the first beforehand"
           : format->problem.empty()                          ? "`dequantize` the second beforehand"
                                     : "start from the unquantized models");
    if (leader == nullptr ||
        (has_layer_settings(*format->declaration) && !has_layer_settings(*leader->declaration))) {
      leader = format;
      leader_name = name;
    }
  }
  return leader;
}

// `overrides` maps a module to its own settings, or to false. `default_key` needs no override.
void update_overrides(Json& overrides, const std::string& default_key,
                      const QuantChanges& changes) {
  std::unordered_set<std::string_view> touched, plain;
  for (const auto* entries : {&changes.departed, &changes.arrived})
    for (const auto* entry : *entries) touched.insert(module_of(entry->first));
  // Appending to the underlying list avoids a search for each key.
  Json::object_t result;
  for (const auto& [module, value] : overrides.get_ref<const Json::object_t&>()) {
    if (value == false) plain.insert(module);
    if (!touched.contains(module) || !(value.is_object() || value.is_boolean()))
      result.emplace_back(module, value);
  }
  for (const auto* entry : changes.arrived) {
    const std::string_view module = module_of(entry->first);
    if (const QuantFormat* format = format_of(entry->second)) {
      if (!format->settings->key.empty() && format->settings->key != default_key)
        result.emplace_back(module, format->settings->json);
    } else if (const auto* origin = changes.origin_of(entry->second);
               origin != nullptr && plain.contains(module_of(origin->first))) {
      result.emplace_back(module, false);
    }
  }
  overrides = std::move(result);
}

void update_modelopt_layers(Declaration& declaration, const QuantChanges& changes) {
  for (Json* root : declaration.places()) {
    Json& holder = value_at(*root, "quantization").is_object() ? (*root)["quantization"] : *root;
    if (value_at(holder, "quantized_layers").is_object())
      update_overrides(holder["quantized_layers"], "", changes);
  }
}

void update_declaration(Declaration& declaration, const QuantChanges& changes) {
  if (declaration.method == QuantMethod::Mlx) {
    // MLX takes a module for plain when it has no scales, so it needs no ignore list.
    const std::string default_key = SettingsIndex(declaration).find("")->key;
    return update_overrides(declaration.config, default_key, changes);
  }
  update_ignore_lists(declaration, changes);
  if (declaration.layout != ColumnLayout::None) update_column_rules(declaration, changes);
  if (declaration.method == QuantMethod::CompressedTensors) {
    update_config_groups(declaration, changes);
    if (std::ranges::any_of(changes.arrived,
                            [](const auto* entry) { return format_of(entry->second); }))
      update_decoding_flag(declaration.config, changes.now, changes.layout);
  }
  if (declaration.method == QuantMethod::ModelOpt) update_modelopt_layers(declaration, changes);
}

// A model that needs a new declaration takes the one that came with its weights.
Declaration adopted_declaration(const QuantFormat& format, Checkpoint& checkpoint) {
  Declaration declaration = *format.declaration;
  const bool has_cache_scales = std::ranges::any_of(
      checkpoint.tensors, [](const auto& entry) { return entry.first.ends_with(".k_scale"); });
  if (!has_cache_scales && declaration.config.contains("kv_cache_scheme"))
    declaration.config["kv_cache_scheme"] = nullptr;
  erase_declaration(checkpoint);
  return declaration;
}

// Returns the format that more than half of the quantized weights have, or null.
const QuantFormat* majority_format(const Tensors& tensors) {
  std::map<std::string_view, size_t> counts;
  const auto total = static_cast<size_t>(
      std::ranges::count_if(tensors, [](const auto& entry) { return format_of(entry.second); }));
  for (const auto& [name, tensor] : tensors) {
    const QuantFormat* format = format_of(tensor);
    if (format != nullptr && ++counts[format->settings->key] > total / 2) return format;
  }
  return nullptr;
}

// MLX lists each module that departs from the default, so a new majority becomes the default.
const QuantFormat* new_mlx_default(const TensorSnapshot& before, const Tensors& now) {
  const QuantFormat* majority = majority_format(now);
  const bool is_new =
      majority != nullptr && std::ranges::none_of(before, [&](const auto& entry) {
        const QuantFormat* format = format_of(entry.second);
        return format != nullptr && format->settings->key == majority->settings->key;
      });
  return is_new && majority->declaration->method == QuantMethod::Mlx ? majority : nullptr;
}

bool all_plain(const auto& tensors) {
  return std::ranges::all_of(tensors, [](const auto& entry) { return is_plain(entry.second); });
}

}  // namespace

QuantChanges::QuantChanges(const TensorSnapshot& before, const Tensors& after,
                           const ModelLayout& described)
    : now(after), layout(described), first(before.empty()) {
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

void QuantChanges::leave_out_known(const Declaration& declaration) {
  if (!first || !declaration.written_for) return;
  first = false;
  std::erase_if(arrived, [&](Entry entry) {
    const auto known = declaration.written_for->find(entry->first);
    return known != declaration.written_for->end() && known->second == stored_state(entry->second);
  });
}

std::optional<QuantMethod> update_quantization_config(const TensorSnapshot& before,
                                                      Checkpoint& checkpoint) {
  const Tensors& now = checkpoint.tensors;
  if (all_plain(now)) {
    if (all_plain(before)) return std::nullopt;
    const bool had_weights =
        std::ranges::any_of(before, [](const auto& entry) { return format_of(entry.second); });
    // The weights of an unknown method may look plain.
    if (had_weights || read_declaration(checkpoint).method != QuantMethod::Other)
      erase_declaration(checkpoint);
    return QuantMethod::Undeclared;
  }

  Declaration declaration = read_declaration(checkpoint);
  std::optional<QuantMethod> adopted;
  bool first = false;
  if (const QuantFormat* leader = leading_format(now)) {
    const bool method_is_new = std::ranges::none_of(before, [&](const auto& entry) {
      const QuantFormat* format = format_of(entry.second);
      return format != nullptr && one_config_can_hold(*format, *leader);
    });
    // A config that a recipe dropped or replaced stays as the recipe has it.
    if (!method_is_new && !same_method(declaration, *leader->declaration)) return std::nullopt;
    const bool can_grow = same_method(declaration, *leader->declaration) &&
                          (declaration.method == QuantMethod::CompressedTensors ||
                           (!method_is_new && has_layer_settings(declaration)));
    const bool takes_leaders =
        !can_grow && (method_is_new || has_layer_settings(*leader->declaration));
    if (const QuantFormat* model = takes_leaders ? leader : new_mlx_default(before, now)) {
      declaration = adopted_declaration(*model, checkpoint);
      adopted = declaration.method;
    }
    first = adopted || method_is_new;
  }
  if (declaration.method == QuantMethod::Undeclared) return std::nullopt;

  const TensorSnapshot nothing;
  const ModelLayout layout(checkpoint);
  QuantChanges changes(first ? nothing : before, now, layout);
  changes.leave_out_known(declaration);
  if (first || !changes.arrived.empty() || !changes.departed.empty()) {
    update_declaration(declaration, changes);
    write_declaration(checkpoint, declaration);
    follow_sentence_modules(checkpoint);
  }
  return adopted;
}

}  // namespace graftfs
