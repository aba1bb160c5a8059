#include "overlay/model/layer_config.h"

#include <algorithm>
#include <initializer_list>
#include <set>
#include <utility>

#include "base/text.h"
#include "overlay/model/checkpoint.h"

namespace graftfs {
namespace {

// The objects of the config that may describe the stack.
template <typename Config>
std::vector<Config*> layer_sections(Config& config, LayerStack stack) {
  std::vector<const char*> paths{"", "/text_config", "/language_config", "/llm_config"};
  if (stack == LayerStack::Vision) paths = {"/vision_config"};
  if (stack == LayerStack::Audio) paths = {"/audio_config"};
  std::vector<Config*> sections;
  for (const char* path : paths) {
    const Json::json_pointer pointer(path);
    if (config.contains(pointer) && config.at(pointer).is_object())
      sections.push_back(&config.at(pointer));
  }
  return sections;
}

// The keys of `section` that hold the stack's layer count.
std::vector<const char*> layer_count_keys(const Json& section, LayerStack stack) {
  const auto present = [&](std::vector<const char*> keys) {
    std::erase_if(keys, [&](const char* key) {
      const Json count = section.value(key, Json());
      if (count.is_number_float() ||
          (count.is_string() && parse_unsigned(count.get<std::string>())))
        fail("{} has {} = {}; write it as a whole number", kConfigFile, key, count.dump());
      return !count.is_number_integer() || count < 0;
    });
    return keys;
  };
  if (stack == LayerStack::Mtp)
    return present({"mtp_num_hidden_layers", "num_nextn_predict_layers"});
  // Beside these, the usual keys count the encoder's layers.
  auto decoder_keys = present({"decoder_layers", "num_decoder_layers"});
  if (stack == LayerStack::Decoder && !decoder_keys.empty()) return decoder_keys;
  return present({"num_hidden_layers", "n_layer", "n_layers", "num_layers",
                  "num_transformer_layers", "encoder_layers", "depth"});
}

// As mlp_only_layers: [0, 5]. Flags such as no_rope_layers: [1, 1, 0] only look like one.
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

class LayerSettings {
 public:
  LayerSettings(LayerStack stack, const LayerOrder& order)
      : stack_(stack), order_(order), places_(order.places()) {}

  LayerRemarks remarks;

  void reorder(Json& section) {
    const auto count_keys = layer_count_keys(section, stack_);
    if (!count_keys.empty() && section[count_keys[0]] != order_.old_count) return;
    for (const char* key : count_keys)
      if (section[key] == order_.old_count) set(key, section[key], order_.sources.size());
    // Other settings beside these counts may be those of another stack.
    if (stack_ == LayerStack::Mtp || section.contains("decoder_layers")) return;

    // A list may have entries for MTP layers, whether or not the model holds them.
    const Json mtp_layers = section.value("num_nextn_predict_layers", Json());
    const uint64_t trailing =
        std::max(order_.trailing, mtp_layers.is_number_unsigned() ? mtp_layers.get<uint64_t>() : 0);
    for (auto& [key, value] : section.get_ref<Json::object_t&>()) {
      if (value.is_array())
        reorder_list(key, value, trailing);
      else if (value.is_string() && key == "hybrid_override_pattern")
        reorder_letters(key, value);
      else if (value.is_number_unsigned())
        reorder_number(key, value, section);
    }
  }

 private:
  void set(std::string_view key, Json& value, Json replacement) {
    if (value == replacement) return;
    value = std::move(replacement);
    remarks.notes.push_back(value.is_number()
                                ? fmt::format("{} is now {}", key, value.dump())
                                : fmt::format("{} was updated for the new order", key));
  }

  // One entry for each new layer, then those past the old count.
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
    if (contains_any(key, {"architectures", "token", "section", "limit", "range", "image", "patch",
                           "label", "modules", "ignore", "lang"}) ||
        (stack_ != LayerStack::Vision && contains_any(key, {"vision", "visual"})))
      return;
    if (lists_layer_numbers(key, list))
      set(key, list, renumbered(list));
    else if (list.size() >= order_.old_count && list.size() - order_.old_count <= trailing)
      set(key, list, reordered(list.get_ref<const Json::array_t&>()));
  }

  std::set<uint64_t> renumbered(const Json& list) const {
    std::set<uint64_t> numbers;
    for (const Json& item : list) {
      const auto old = item.get<uint64_t>();
      if (old < order_.old_count)
        numbers.insert(places_[old].begin(), places_[old].end());
      else
        numbers.insert(old - order_.old_count + order_.sources.size());
    }
    return numbers;
  }

  // A letter for each layer.
  void reorder_letters(std::string_view key, Json& value) {
    const auto& letters = value.get_ref<const std::string&>();
    const bool ascii = std::ranges::all_of(letters, [](unsigned char c) { return c < 0x80; });
    if (ascii && letters.size() == order_.old_count) set(key, value, reordered(letters));
  }

  void reorder_number(std::string_view key, Json& value, const Json& section) {
    const auto number = value.get<uint64_t>();
    if (is_one_of(key, {"first_k_dense_replace", "num_dense_layers", "num_hash_layers"}) ||
        (key == "max_window_layers" && section.value("use_sliding_window", Json()) == true &&
         !section.contains("layer_types"))) {
      // The first `number` layers are of another kind than the rest.
      const auto is_early = [&](uint64_t source) { return source < number; };
      if (std::ranges::is_partitioned(order_.sources, is_early))
        set(key, value, std::ranges::count_if(order_.sources, is_early));
      else
        remarks.warnings.push_back(misfit(key, number));
    } else if (is_one_of(key, {"full_attention_interval", "sliding_window_pattern"})) {
      // Most loaders prefer the list where there is one.
      if (keeps_period(number)) return;
      if (section.contains("layer_types"))
        remarks.notes.push_back(misfit(key, number) + ", for a loader that ignores layer_types");
      else
        remarks.warnings.push_back(misfit(key, number));
    } else if (is_one_of(key, {"decoder_sparse_step", "moe_layer_freq", "attn_layer_period",
                               "expert_layer_period", "interleave_moe_layer_step"})) {
      if (!keeps_period(number)) remarks.warnings.push_back(misfit(key, number));
    }
  }

  bool keeps_period(uint64_t period) const {
    for (size_t place = 0; period > 1 && place < order_.sources.size(); ++place)
      if (order_.sources[place] % period != place % period) return false;
    return true;
  }

  static std::string misfit(std::string_view key, uint64_t number) {
    return fmt::format("{} is {}, which cannot describe the new order of layers", key, number);
  }

  LayerStack stack_;
  const LayerOrder& order_;
  std::vector<std::vector<uint64_t>> places_;
};

}  // namespace

LayerStack layer_stack_of(std::string_view prefix) {
  if (contains_any(prefix, {"mtp", "nextn"})) return LayerStack::Mtp;
  if (contains_any(prefix, {"vision", "visual", "vit.", "image"})) return LayerStack::Vision;
  if (contains_any(prefix, {"audio", "speech"})) return LayerStack::Audio;
  return contains_any(prefix, {"encoder"}) ? LayerStack::Encoder : LayerStack::Decoder;
}

std::optional<uint64_t> declared_layer_count(const Json& config, LayerStack stack) {
  for (const Json* section : layer_sections(config, stack))
    if (const auto keys = layer_count_keys(*section, stack); !keys.empty())
      return section->at(keys[0]).get<uint64_t>();
  return std::nullopt;
}

std::vector<std::vector<uint64_t>> LayerOrder::places() const {
  std::vector<std::vector<uint64_t>> result(old_count);
  for (size_t place = 0; place < sources.size(); ++place) result[sources[place]].push_back(place);
  return result;
}

LayerRemarks reorder_layer_settings(Json& config, LayerStack stack, const LayerOrder& order) {
  LayerSettings settings(stack, order);
  for (Json* section : layer_sections(config, stack)) settings.reorder(*section);
  return settings.remarks;
}

}  // namespace graftfs
