// Reads from a config how its layers differ, and says so in the keys.

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "overlay/dialect/gguf/block_keys.h"
#include "overlay/dialect/gguf/conversion.h"

namespace graftfs {
namespace {

std::vector<bool> full_by_config(const Json& kinds, const ModelSettings& settings,
                                 uint64_t layers) {
  const std::string name = kinds.value("zeros", "layer_types");
  const Json mark = kinds.contains("zeros") ? Json(0) : Json("full_attention");
  std::vector<bool> is_full;
  if (const Json& types = settings.find(name); types.is_array()) {
    if (types.size() != layers)
      fail("config.json: {} lists {} of {} layers", name, types.size(), layers);
    for (const Json& type : types) is_full.push_back(type == mark || (type == false && mark == 0));
  } else if (const Json& numbers = settings.find(text_at(kinds, "numbers")); numbers.is_array()) {
    for (uint64_t layer = 0; layer < layers; ++layer)
      is_full.push_back(std::ranges::count(numbers, Json(layer)) > 0);
  } else {
    const std::string from = kinds.value("from", "null");
    is_full = every_so_many(settings.evaluate(from).is_null() ? kinds.at("usual").get<uint64_t>()
                                                              : settings.count(from),
                            layers);
  }
  return is_full;
}

// The keys have one size of heads for the layers with full attention, and one for the others.
void check_per_layer_config(const Json& names, const ModelSettings& settings,
                            const std::vector<bool>& is_full, Diagnostics& diagnostics) {
  const Json& given = settings.find("per_layer_config");
  if (given.empty()) return;
  bool fits =
      given.is_object() && std::ssize(given) == std::count(is_full.begin(), is_full.end(), true);
  for (const auto& [key, own] : given.items()) {
    const uint64_t layer = parse_unsigned(key).value_or(UINT64_MAX);
    fits = fits && layer < is_full.size() && is_full[layer] && own == given.front();
  }
  for (const auto& entry : given.front().items())
    fits = fits && std::ranges::count(names, Json(entry.key())) > 0;
  if (!fits)
    diagnostics.report(code::kIgnoredSetting,
                       "llama.cpp follows per_layer_config only if that gives the same {} to all "
                       "layers with full attention, and nothing else",
                       fmt::join(names.get<Names>(), " and "));
}

// transformers shares the last keys and values of the same kind of layer. llama.cpp takes them from
// two fixed places.
void check_shared_kv(uint64_t first, const std::vector<bool>& is_full, Diagnostics& diagnostics) {
  for (uint64_t layer = first; layer < is_full.size(); ++layer) {
    if (first >= 2 && is_full[first - 1] && (is_full[layer] || !is_full[first - 2])) continue;
    diagnostics.report(
        code::kBrokenResult,
        "llama.cpp would share other keys and values than the model does, unless the "
        "last two layers before those of num_kv_shared_layers have a sliding window "
        "and then full attention");
    return;
  }
}

void write_lists(const Json& lists, ModelSettings settings, const std::vector<bool>& is_full,
                 uint64_t first_shared, GgufModel& gguf) {
  for (const GgufType type : kListedGgufTypes) {
    for (const auto& entry : value_at(lists, gguf_type_name(type)).items()) {
      const std::string expression = entry.value();
      Json values = Json::array();
      for (uint64_t layer = 0; layer < is_full.size(); ++layer) {
        settings.set("is_full", is_full[layer]);
        settings.set("is_other", !is_full[layer]);
        settings.set("shares_kv", layer >= first_shared);
        values.push_back(settings.evaluate(expression));
      }
      // llama.cpp takes one number for all layers.
      const bool is_one =
          type == GgufType::I32 && std::ranges::count(values, values.front()) == std::ssize(values);
      gguf.keys.insert_or_assign(
          gguf.own_key(entry.key()), with_context("config.json: " + expression, [&] {
            return is_one ? GgufValue(GgufType::U32, values.front()) : GgufValue(type, values);
          }));
    }
  }
}

}  // namespace

void write_layer_kinds(const Json& family, const ModelLayout& layout, const ModelSettings& settings,
                       GgufModel& gguf, Diagnostics& diagnostics) {
  const Json* period = find_path(family, "period");
  const Json* kinds = period != nullptr ? period : find_path(family, "kinds");
  if (kinds == nullptr) return;
  const uint64_t layers = gguf.layers();
  std::vector<bool> is_full = full_by_config(*kinds, settings, layers);
  if (layout.family().last_layer_type == "full_attention") is_full.back() = true;
  if (const Json* names = find_path(family, "full_layers_differ_in"))
    check_per_layer_config(*names, settings, is_full, diagnostics);
  check_shared_kv(first_sharing_block(gguf), is_full, diagnostics);
  write_lists(value_at(family, "by_layer"), settings, is_full, first_sharing_block(gguf), gguf);
  if (period == nullptr) return;
  // A list that has a key of its own does not get in the way of builds that read the period.
  if (const std::string list = text_at(*period, "list");
      period->contains("reads_list") ||
      (list != text_at(*period, "key") && settings.find("layer_types").is_array()))
    gguf.keys.emplace(gguf.own_key(list),
                      GgufValue(GgufType::Bool, std::vector(gguf.count("block_count"), false)));
  set_full_layers(gguf, *period, is_full, diagnostics);
}

}  // namespace graftfs
