// Compares the config of a GGUF's base with its keys.

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "overlay/dialect/gguf/block_keys.h"
#include "overlay/dialect/gguf/source_weights.h"

namespace graftfs {
namespace {

bool is_nearly(const Json& left, const Json& right) {
  constexpr double kTolerance = 1e-4;
  if (left.is_array() && right.is_array()) return std::ranges::equal(left, right, is_nearly);
  // One value may stand for all layers.
  if (left.is_array())
    return std::ranges::all_of(left, [&](const Json& each) { return is_nearly(each, right); });
  if (right.is_array()) return is_nearly(right, left);
  if (!left.is_number_float() && !right.is_number_float()) return left == right;
  return left.is_number() && right.is_number() &&
         std::abs(left.get<double>() - right.get<double>()) <=
             kTolerance * std::abs(left.get<double>());
}

// Returns what llama.cpp takes the key to be, or null where converters differ in writing it.
Json value_or_default(const GgufModel& gguf, const std::string& key) {
  static const Json defaults{{"rope.freq_base", 10000},      {"rope.freq_base_swa", 10000},
                             {"rope.scaling.type", "none"},  {"rope.scaling.factor", 1},
                             {"final_logit_softcapping", 0}, {"expert_count", 0},
                             {"attention.causal", true},     {"attention.temperature_scale", 0}};
  const auto found = gguf.keys.find(gguf.own_key(key));
  // LongRoPE shows in its factors.
  if (found == gguf.keys.end() || found->second.json() == "longrope")
    return defaults.value(key, Json());
  return found->second.json();
}

// Whether the key may differ: it changes no answer, or is compared in another way.
bool is_free_key(std::string_view key, const Json& family) {
  return is_one_of(key, {"context_length", "block_count", "vocab_size",
                         text_at(family, "period.key"), text_at(family, "period.list")}) ||
         std::ranges::count(value_at(family, "unread"), Json(key)) > 0 ||
         (key == "attention.sliding_window" && family.contains("ignores_window")) ||
         (key == "attention.causal" && family.contains("is_encoder"));
}

bool gives_a_size(std::string_view key) {
  return !key.starts_with("rope.") && !contains_any(key, {"used", "expert_group"}) &&
         contains_any(key, {"_length", "_count", "_rank", "ssm."});
}

Json factors_of(const Checkpoint& model, const char* name) {
  const auto found = model.tensors.find(name);
  if (found == model.tensors.end()) return nullptr;
  return with_context(name, [&] { return values_of_small(found->second); });
}

std::string key_value_text(const Json& value) {
  return value.is_number_float() ? fmt::format("{:g}", value.get<double>())
                                 : value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace

void check_base_settings(const Checkpoint& model, const Checkpoint& base, const ModelLayout& layout,
                         Diagnostics& diagnostics) {
  const GgufModel& own = gguf_of(model);
  if (layout.model_type().empty()) fail("its base needs a config.json with a model_type");
  const Checkpoint expected =
      gguf_family(layout.model_type()).empty()
          ? Checkpoint{.header = GgufModel()}
          : with_context("its base", [&] { return settings_for_llama_cpp(base, layout); });
  const GgufModel& other = gguf_of(expected);
  if (const std::string older = text_at(other.family(), "older_architecture");
      own.architecture() != other.architecture() && (older.empty() || own.architecture() != older))
    fail(
        "its architecture is {:.100}, which graftfs does not make of the base's model_type {:.100}",
        own.architecture(), layout.model_type());
  if (own.layers() != other.layers())
    fail("it has {}, but the base has {}; name the model that it was made of",
         count_of(own.layers(), "layer"), other.layers());

  std::set<std::string> keys;
  const std::string lead = own.own_key("");
  for (const GgufModel* each : {&own, &other})
    for (const auto& entry : each->keys)
      if (const std::string start = each->own_key(""); entry.first.starts_with(start))
        keys.insert(entry.first.substr(start.size()));
  // Older converters described latent attention by other heads.
  if (own.count("attention.key_length_mla") != other.count("attention.key_length_mla") &&
      own.count("attention.key_length_mla") == 0)
    for (const char* key :
         {"attention.head_count_kv", "attention.key_length", "attention.value_length"})
      keys.erase(key);

  Names differences;
  for (const std::string& key : keys) {
    const Json given = value_or_default(own, key), wanted = value_or_default(other, key);
    if (is_free_key(key, own.family()) || given.is_null() || wanted.is_null() ||
        is_nearly(given, wanted))
      continue;
    differences.push_back(fmt::format("{}{:.100} is {:.60}, not {:.60}", lead, key,
                                      key_value_text(given), key_value_text(wanted)));
    if (gives_a_size(key))
      fail("its {} as in the base; name the model that it was made of", differences.back());
  }
  for (const char* name :
       {"rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"})
    if (!is_nearly(factors_of(model, name), factors_of(expected, name)))
      differences.push_back(fmt::format("{} scales RoPE otherwise", name));
  if (const Json* period = find_period(own);
      period != nullptr &&
      full_layers(own, *period, own.layers()) != full_layers(other, *period, own.layers()))
    differences.emplace_back("other layers have full attention");
  if (!differences.empty())
    diagnostics.report(code::kIgnoredSetting,
                       "the GGUF contradicts the base's config.json ({:.500}); name the model that "
                       "it was made of, or a folder with a config that agrees",
                       fmt::to_string(fmt::join(differences, "; ")));
}

}  // namespace graftfs
