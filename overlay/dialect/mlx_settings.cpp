#include "overlay/dialect/mlx_settings.h"

#include "base/text.h"
#include "overlay/model/layout/model_layout.h"

namespace graftfs {
namespace {

void spell_rope(Json& settings, const std::string& model_type) {
  const Json rope = value_at(settings, "rope_parameters");
  const bool is_by_layer = rope.contains("full_attention");
  // Qwen3.5 and the other families with a RoPE for each kind of layer never had other keys.
  if (is_by_layer ? !contains_any(model_type, {"gemma3", "olmo3"})
                  : model_type.starts_with("qwen3_5"))
    return;
  const Json& full = is_by_layer ? rope["full_attention"] : rope;
  for (const auto& [key, value] :
       {std::pair{"rope_theta", &value_at(full, "rope_theta")},
        {"partial_rotary_factor", &value_at(full, "partial_rotary_factor")},
        {"rope_local_base_freq", &value_at(rope, "sliding_attention.rope_theta")}})
    if (value->is_number()) settings[key] = *value;
  // In transformers too, a `rope_scaling` overrules the new key.
  const std::string type = text_at(full, "rope_type");
  if (is_one_of(type, {"", "default"}) || !value_at(settings, "rope_scaling").is_null()) return;
  settings["rope_scaling"] = full;
  settings["rope_scaling"]["type"] = type;
}

}  // namespace

void spell_settings_for_mlx(Checkpoint& model) {
  struct OlderKey {
    const char *family, *key, *saved_as;
  };
  constexpr OlderKey kOlderKeys[] = {
      {"qwen", "num_experts", "num_local_experts"},
      {"gemma3", "sliding_window_pattern", "_sliding_window_pattern"}};
  Json config = model.try_read_json();
  if (config.empty()) return;
  const std::string model_type = text_at(config, "model_type");
  for (const std::string& section : language_sections(config)) {
    Json& settings = section_at(config, section);
    spell_rope(settings, model_type);
    for (const auto& [family, key, saved_as] : kOlderKeys)
      if (model_type.starts_with(family) && settings.contains(saved_as))
        settings.emplace(key, Json(settings[saved_as]));
  }
  model.write_json(config);
}

}  // namespace graftfs
