#include "overlay/model/layout/layer_settings.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "overlay/model/layout/end_tokens.h"
#include "overlay/model/names.h"

namespace graftfs {
namespace {

// A period is a setting that makes every nth layer of another kind.
struct LayerPeriod {
  std::string_view key;
  const char* list;         // Most loaders prefer this list, if the config has it.
  const char* offset = "";  // The key that says which layer of each period is the odd one.
};

constexpr LayerPeriod kLayerPeriods[] = {
    {"full_attention_interval", "layer_types"},
    {"sliding_window_pattern", "layer_types"},
    {"_sliding_window_pattern", "layer_types"},
    {"global_attn_every_n_layers", "layer_types"},
    {"layer_group_size", "layer_types"},
    {"no_rope_layer_interval", "no_rope_layers"},
    {"attn_layer_period", "layers_block_type", "attn_layer_offset"},
    {"interleave_moe_layer_step", "moe_layers"},
    {"moe_layer_freq", "mlp_layer_types"},
    {"moe_layer_interval", "mlp_layer_types"},
    {"decoder_sparse_step", "mlp_layer_types"},
    {"encoder_sparse_step", "mlp_layer_types"},
    {"expert_layer_period", "mlp_layer_types", "expert_layer_offset"}};

// Detects a list such as mlp_only_layers: [0, 5]. Lists of flags, such as no_rope_layers, are not.
bool lists_layer_numbers(std::string_view key, const Json& list) {
  const Words endings{"_layers", "_ids", "_idx", "_idxs", "_indices", "_indexes"};
  if (key == "no_rope_layers" || !contains_any(key, {"layer", "attn", "att_", "visual"}) ||
      std::ranges::none_of(endings, [&](auto ending) { return key.ends_with(ending); }))
    return false;
  std::set<uint64_t> seen;
  return std::ranges::all_of(list, [&](const Json& item) {
    return item.is_number_integer() && item >= 0 && seen.insert(item.get<uint64_t>()).second;
  });
}

// Whether the settings give attention to any layer, by its kind or by its number.
bool lists_attention(const Json& section) {
  for (const char* key :
       {"layer_types", "layers_block_type", "block_types", "attn_layer_indices", "full_attn_idxs"})
    for (const Json& entry : value_at(section, key))
      if (!entry.is_string() ||
          !is_one_of(entry.get_ref<const std::string&>(),
                     {"linear_attention", "mamba", "conv", "recurrent", "moe", "mlp"}))
        return true;
  return false;
}

class LayerSettings {
 public:
  LayerSettings(const ModelLayout& layout, const LayerStack& stack, const LayerOrder& order,
                Diagnostics& diagnostics)
      : layout_(layout),
        stack_(stack),
        order_(order),
        places_(order.places()),
        diagnostics_(diagnostics) {}

  bool has_kinds = false;

  void reorder_config(Json& config) {
    for (const auto& [key, count] : stack_.implied_counts) make_path(config, key) = count;
    for (const std::string& key : stack_.count_keys)
      set(leaf_of(key), make_path(config, key), order_.sources.size());
    if (stack_.kind == Part::Mtp) return;
    const size_t said_of_counts = diagnostics_.all.size();
    for (const std::string& path : stack_.sections) {
      if (!path.empty() && find_path(config, path) == nullptr) continue;
      Json& section = section_at(config, path);
      if (!section.is_object()) continue;
      if (is_decoder() && path == stack_.sections.back()) write_implied_lists(section);
      const Json before = section;
      reorder_section(section);
      if (is_decoder()) check_kinds(before, section);
      if (layout_.has(Trait::NumbersHybrids)) check_hybrids(value_at(before, "layers_block_type"));
      const std::string& last = layout_.family().last_layer_type;
      if (const Json& kinds = value_at(section, "layer_types");
          is_decoder() && !last.empty() && kinds.is_array() && !kinds.empty() &&
          kinds.back() != last)
        diagnostics_.report(code::kBrokenResult,
                            "loaders make this family's last layer {}, whatever layer_types says; "
                            "end the order with one",
                            last);
    }
    has_kinds = diagnostics_.all.size() > said_of_counts;
  }

  // Whisper lists the heads for its timestamps as [layer, head].
  void reorder_generation_config(Json& config) {
    const auto heads = config.find("alignment_heads");
    if (!is_decoder() || heads == config.end() || !heads->is_array()) return;
    Json kept = Json::array();
    for (const Json& pair : *heads)
      if (pair.is_array() && pair.size() == 2 && pair[0].is_number_unsigned())
        for (const uint64_t layer : renumbered(Json::array({pair[0]})))
          kept.push_back({layer, pair[1]});
    set("alignment_heads", *heads, std::move(kept));
  }

  // params.json is Mistral's own config, which vLLM prefers.
  void reorder_params(Json& params) {
    if (is_decoder() && params.is_object() && params.value("n_layers", Json()) == order_.old_count)
      set("n_layers", params["n_layers"], order_.sources.size());
  }

 private:
  bool is_decoder() const { return stack_.kind == Part::Decoder; }

  void check_hybrids(const Json& kinds) {
    if (!kinds.is_array()) return;
    auto next = kinds.begin();
    for (const uint64_t source : order_.sources) {
      if (source >= kinds.size() || kinds[source] != "hybrid") continue;
      next = std::find(next, kinds.end(), "hybrid");
      if (std::cmp_not_equal(next - kinds.begin(), source)) {
        diagnostics_.report(code::kBrokenResult,
                            "each hybrid layer finds its weights by its place among them, so "
                            "only the last ones can be dropped, and none moved or repeated");
        return;
      }
      ++next;
    }
  }

  // Reports the loaders that cannot run the kinds of layers in their new order.
  void check_kinds(const Json& before, const Json& after) {
    if (lists_attention(before) && !lists_attention(after) && !layout_.has(Trait::NeedsNoAttention))
      diagnostics_.report(code::kLoaderMisreads, "cannot generate once no layer has attention")
          .concerning({Loader::Transformers});
    const Json &old = value_at(before, "layer_types"), &now = value_at(after, "layer_types");
    if (!layout_.has(Trait::MlxReadsPeriod) || !old.is_array() || old.empty()) return;
    const size_t period = std::find(old.begin(), old.end(), "full_attention") - old.begin() + 1;
    for (size_t place = 0; place < now.size() && period <= old.size(); ++place) {
      if ((now[place] == "full_attention") == ((place + 1) % period == 0)) continue;
      diagnostics_
          .report(code::kLoaderMisreads,
                  "ignores layer_types, and gives full attention to one layer in {}, which is "
                  "wrong for layer {}",
                  period, place)
          .concerning({Loader::MlxLm});
      return;
    }
  }

  // Where the config has no list, loaders repeat a pattern, which the new order may break.
  void write_implied_lists(Json& section) const {
    Json periods = layout_.family().implied_lists;
    if (const Json cycle = section.value("block_types", Json());
        cycle.is_array() && !cycle.empty() && cycle.size() != order_.old_count &&
        !keeps_period(cycle.size()))
      periods["block_types"] = std::exchange(section["block_types"], nullptr);
    for (auto& [key, period] : periods.get_ref<Json::object_t&>()) {
      // The config may have a period of its own, whose last layer is the odd one too.
      bool is_known = true;
      for (const LayerPeriod& own : kLayerPeriods) {
        const Json& size = value_at(section, own.key);
        if (own.list != key || size.is_null() || size == period.size()) continue;
        is_known = size.is_number_unsigned() && size > 1 && size <= order_.old_count &&
                   own.key.ends_with("pattern") && period.front() == "sliding_attention";
        if (!is_known) break;
        Json::array_t kinds(size.get<size_t>(), period.front());
        kinds.back() = period.back();
        period = std::move(kinds);
      }
      if (!is_known || !section.value(key, Json()).empty() || keeps_period(period.size())) continue;
      Json& list = section[key] = Json::array();
      for (uint64_t layer = 0; layer < order_.old_count; ++layer)
        list.push_back(period[layer % period.size()]);
    }
  }

  void reorder_section(Json& section) {
    // A list may have entries for MTP layers, whether or not the model holds them.
    uint64_t trailing = order_.trailing;
    for (const std::string& key : layout_.keys(Setting::MtpLayers))
      if (const Json& count = value_at(section, key); count.is_number_unsigned())
        trailing = std::max(trailing, count.get<uint64_t>());
    for (auto& [key, value] : section.get_ref<Json::object_t&>()) {
      // In an encoder-decoder, a setting is the encoder's unless it says otherwise.
      if (stack_.shares_section && contains(key, "decoder") != is_decoder()) continue;
      if (value.is_object())
        reorder_object(key, value);
      else if (value == true && key == "scale_attn_by_inverse_layer_idx" &&
               !keeps_period(UINT64_MAX))
        diagnostics_.report(code::kLayerDepth,
                            "{} is on, so a layer that moves scales its attention differently",
                            key);
      else if (is_one_of(key, {"moe_layer_start_index", "moe_layer_end_index"}))
        reorder_range_end(key, value);
      else if (value.is_array())
        reorder_list(key, value, trailing);
      else if (value.is_string() && key == "hybrid_override_pattern")
        reorder_letters(key, value);
      else if (value.is_number_unsigned())
        reorder_number(key, value, section);
    }
  }

  void reorder_object(std::string_view key, Json& object) {
    if (key == "linear_attn_config") {
      for (auto& [name, list] : object.get_ref<Json::object_t&>())
        if (list.is_array() && lists_layer_numbers(name, list) &&
            std::count(list.begin(), list.end(), 0) == 0)
          set(name, list, renumbered(list, 1));
    } else if (contains(key, "layer")) {
      reorder_by_number(key, object);
    }
  }

  // Reorders an object that is keyed by layer, such as per_layer_config: {"05": {...}}.
  void reorder_by_number(std::string_view key, Json& object) {
    std::map<uint64_t, Json> moved;
    for (const auto& [name, value] : object.get_ref<const Json::object_t&>()) {
      const auto layer = parse_unsigned(name);
      if (!layer) return;
      for (const uint64_t place : renumbered(Json::array({*layer}))) moved[place] = value;
    }
    Json result = Json::object();
    for (auto& [place, value] : moved)
      result.get_ref<Json::object_t&>().emplace_back(std::to_string(place), std::move(value));
    set(key, object, std::move(result));
  }

  void set(std::string_view key, Json& value, Json replacement) {
    if (value == replacement) return;
    value = std::move(replacement);
    diagnostics_.report(
        code::kStepNote, "{} {}", key,
        value.is_number() ? "is now " + value.dump() : "was updated for the new order");
  }

  // Returns one entry for each new layer, followed by the entries past the old count.
  template <typename Sequence>
  Sequence reordered(const Sequence& entries) const {
    Sequence result;
    for (const uint64_t source : order_.sources) result.push_back(entries[source]);
    result.insert(result.end(), entries.begin() + static_cast<ptrdiff_t>(order_.old_count),
                  entries.end());
    return result;
  }

  void reorder_list(std::string_view key, Json& list, uint64_t trailing) {
    // These lists can have one entry for each layer only by chance.
    if (contains_any(key, {"architectures", "token", "section", "range", "image", "patch", "label",
                           "modules", "ignore", "lang"}) ||
        key.ends_with("limit") ||
        (stack_.kind != Part::Vision && layout_.part_of(key) == Part::Vision))
      return;
    if (lists_layer_numbers(key, list))
      set(key, list, renumbered(list));
    else if (list.size() >= order_.old_count && list.size() - order_.old_count <= trailing)
      set(key, list, reordered(list.get_ref<const Json::array_t&>()));
  }

  std::set<uint64_t> renumbered(const Json& list, uint64_t first = 0) const {
    std::set<uint64_t> numbers;
    for (const Json& item : list) {
      const uint64_t old = item.get<uint64_t>() - first;
      if (old >= order_.old_count)
        numbers.insert(old - order_.old_count + order_.sources.size() + first);
      else
        for (const uint64_t place : places_[old]) numbers.insert(place + first);
    }
    return numbers;
  }

  // Reorders a string that has one letter for each layer.
  void reorder_letters(std::string_view key, Json& value) {
    const auto& letters = value.get_ref<const std::string&>();
    const bool ascii = std::ranges::all_of(letters, [](unsigned char c) { return c < 0x80; });
    if (ascii && letters.size() == order_.old_count) set(key, value, reordered(letters));
  }

  void reorder_number(std::string_view key, Json& value, Json& section) {
    const auto number = value.get<uint64_t>();
    if (is_one_of(key, {"first_k_dense_replace", "num_dense_layers", "num_hash_layers"}) ||
        (key == "max_window_layers" && section.value("use_sliding_window", Json()) == true &&
         !section.contains("layer_types"))) {
      if (const auto early = layers_before(number, key, value)) set(key, value, *early);
    } else if (key == "num_kv_shared_layers" && number > 0 && number <= order_.old_count) {
      if (const auto early = layers_before(order_.old_count - number, key, value))
        set(key, value, order_.sources.size() - *early);
    } else if (const auto* period = std::ranges::find(kLayerPeriods, key, &LayerPeriod::key);
               period != std::end(kLayerPeriods) && !keeps_period(number)) {
      if (section.value(period->list, Json()).is_array())
        diagnostics_.report(code::kStepNote, "{}, for a loader that ignores {}",
                            misfit(key, number), period->list);
      else if (!move_offset(number, period->offset, section))
        refuse(key, number).settings->emplace_back(period->list);
    }
  }

  // ERNIE numbers its first and last layer of experts, once for text and perhaps once for images.
  void reorder_range_end(std::string_view key, Json& numbers) {
    const uint64_t past = contains(key, "_end_") ? 1 : 0;
    // Iterating over a number visits the number.
    for (Json& value : numbers) {
      if (!value.is_number_unsigned()) continue;
      const auto early = layers_before(value.get<uint64_t>() + past, key, value);
      if (early && *early < past)  // An end of -1 would mean the last layer.
        refuse(key, value.get<uint64_t>());
      else if (early)
        set(key, value, *early - past);
    }
  }

  // The layers before `boundary` are of another kind than the rest. Counts them in the new order,
  // or reports the setting if they no longer come first.
  std::optional<uint64_t> layers_before(uint64_t boundary, std::string_view key,
                                        const Json& value) {
    const auto is_early = [&](uint64_t source) { return source < boundary; };
    if (std::ranges::is_partitioned(order_.sources, is_early))
      return std::ranges::count_if(order_.sources, is_early);
    refuse(key, value.get<uint64_t>());
    return std::nullopt;
  }

  // Returns whether some offset puts the odd layers where the new order has them, and sets it.
  bool move_offset(uint64_t period, const char* key, Json& section) {
    const Json old = section.value(key, Json());
    if (!old.is_number_unsigned() || !layout_.has(Trait::PeriodsHaveOffsets)) return false;
    const auto is_odd = [&](uint64_t source) { return old == source % period; };
    const uint64_t first = std::ranges::find_if(order_.sources, is_odd) - order_.sources.begin();
    for (size_t place = 0; place < order_.sources.size(); ++place)
      if (first >= period || is_odd(order_.sources[place]) != (place % period == first))
        return false;
    set(key, section[key], first);
    return true;
  }

  bool keeps_period(uint64_t period) const {
    for (size_t place = 0; period > 1 && place < order_.sources.size(); ++place)
      if (order_.sources[place] % period != place % period) return false;
    return true;
  }

  Diagnostic& refuse(std::string_view key, uint64_t number) {
    return diagnostics_.add({.code = code::kBrokenResult,
                             .text = misfit(key, number),
                             .settings = Names{std::string(key)}});
  }

  static std::string misfit(std::string_view key, uint64_t number) {
    return fmt::format("{} is {}, which cannot describe the new order of layers", key, number);
  }

  const ModelLayout& layout_;
  const LayerStack& stack_;
  const LayerOrder& order_;
  std::vector<std::vector<uint64_t>> places_;
  Diagnostics& diagnostics_;
};

}  // namespace

std::vector<std::vector<uint64_t>> LayerOrder::places() const {
  std::vector<std::vector<uint64_t>> result(old_count);
  for (size_t place = 0; place < sources.size(); ++place) result[sources[place]].push_back(place);
  return result;
}

bool LayerOrder::changes_nothing() const {
  return sources.size() == old_count &&
         std::ranges::adjacent_find(sources, std::greater_equal()) == sources.end();
}

bool reorder_layer_settings(Checkpoint& model, const ModelLayout& layout, const LayerStack& stack,
                            const LayerOrder& order, Diagnostics& diagnostics) {
  LayerSettings settings(layout, stack, order, diagnostics);
  for (const auto& [file, reorder] :
       {std::pair{kConfigFile, &LayerSettings::reorder_config},
        {kGenerationConfigFile, &LayerSettings::reorder_generation_config},
        {"params.json", &LayerSettings::reorder_params}}) {
    Json value = model.try_read_json(file);
    if (value.empty()) continue;
    (settings.*reorder)(value);
    model.write_json(value, file);
  }
  return settings.has_kinds;
}

Json settings_of_layer(const ModelLayout& layout, uint64_t layer, uint64_t count) {
  Json settings = Json::object();
  for (const auto& [key, period] : layout.family().implied_lists.items())
    settings[key] = period[layer % period.size()];
  const Json& section = section_at(layout.config(), language_sections(layout.config()).back());
  for (const auto& [key, list] : section.items())
    if (list.is_array() && list.size() == count && contains(key, "layer"))
      settings[key] = list[layer];
  return settings;
}

}  // namespace graftfs
