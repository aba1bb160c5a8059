// What llama.cpp needs of a scaled RoPE, beyond the keys that the table lists.

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/error.h"
#include "codec/gguf.h"
#include "overlay/dialect/gguf/conversion.h"

namespace graftfs {
namespace {

void add_factors(Checkpoint& model, const char* name, const Json& factors) {
  const GgufValue encoded(GgufType::F32, factors);
  add_tensor(model.tensors, name, {Dtype::F32, {factors.size()}, inline_data(*encoded.elements())});
}

uint64_t pairs_in(const ModelSettings& settings, std::string_view expression) {
  constexpr uint64_t kMostPairs = 65'536;
  const uint64_t pairs = settings.count(expression);
  if (pairs > kMostPairs) fail("config.json: a head has over {} dimensions", 2 * kMostPairs);
  return pairs;
}

// Only the first frequencies turn. llama.cpp stops the others by dividing them by a huge number.
Json proportional_factors(const ModelSettings& settings) {
  constexpr double kHuge = 1e30;
  const uint64_t pairs = pairs_in(settings, "full_head_size / 2");
  const double turning =
      std::floor(settings.number("rope.partial_rotary_factor | 1") * static_cast<double>(pairs));
  const double factor = settings.number("rope.factor | 1");
  Json factors = Json::array();
  for (uint64_t pair = 0; pair < pairs; ++pair)
    factors.push_back(static_cast<double>(pair) < turning ? factor : kHuge);
  return factors;
}

// Frequencies with a wavelength that is short for the original context stay. Long ones are divided
// by `factor`, and the ones between are interpolated.
Json llama3_factors(const ModelSettings& settings) {
  const uint64_t pairs = pairs_in(settings, "head_size / 2");
  const double base = settings.number("rope.rope_theta"), factor = settings.number("rope.factor");
  const double low = settings.number("rope.low_freq_factor"),
               high = settings.number("rope.high_freq_factor");
  const double context =
      settings.number("rope.original_max_position_embeddings | max_position_embeddings");
  Json factors = Json::array();
  for (uint64_t pair = 0; pair < pairs; ++pair) {
    const double wavelength =
        2 * std::numbers::pi *
        std::pow(base, static_cast<double>(pair) / static_cast<double>(pairs));
    const double kept = std::clamp((context / wavelength - low) / (high - low), 0.0, 1.0);
    factors.push_back(1 / ((1 - kept) / factor + kept));
  }
  return factors;
}

void add_long_rope(const ModelSettings& settings, Checkpoint& model) {
  const uint64_t pairs = settings.count("rotary_size / 2");
  for (const auto& [setting, name] : {std::pair{"rope.long_factor", "rope_factors_long.weight"},
                                      {"rope.short_factor", "rope_factors_short.weight"}}) {
    const Json& factors = settings.find(setting);
    if (!factors.is_array() || factors.size() != pairs)
      fail("config.json: {} must list {} numbers", setting, pairs);
    add_factors(model, name, factors);
  }
  const double context = settings.number("original_max_position_embeddings");
  const double stretch =
      settings.number("rope.factor | max_position_embeddings / original_max_position_embeddings");
  Json scale = settings.find("rope.attention_factor");
  if (scale.is_null())
    scale = stretch > 1 ? std::sqrt(1 + std::log(stretch) / std::log(context)) : 1;
  gguf_of(model).keys.emplace(gguf_of(model).own_key("rope.scaling.attn_factor"),
                              GgufValue(GgufType::F32, scale));
}

// llama.cpp scales YaRN's rotations by 1 + 0.1 ln(factor), and then by this key.
void add_yarn_scale(const ModelSettings& settings, GgufModel& gguf) {
  const double log = std::log(settings.number("rope.factor"));
  const auto scale_at = [&](double weight) { return 1 + 0.1 * weight * std::max(log, 0.0); };
  const auto has = [&](const char* name) { return settings.find(name) > 0; };
  double scale = scale_at(1);
  if (has("rope.attention_factor"))
    scale = settings.number("rope.attention_factor");
  else if (has("rope.mscale") && has("rope.mscale_all_dim"))
    scale =
        scale_at(settings.number("rope.mscale")) / scale_at(settings.number("rope.mscale_all_dim"));
  // It divides by the scale of this weight, if the keys give one.
  if (const Json weight = gguf_scalar(gguf.keys, gguf.own_key("rope.scaling.yarn_log_multiplier"));
      weight.is_number())
    scale *= scale_at(weight);
  if (scale != scale_at(1))
    gguf.keys.emplace(gguf.own_key("rope.scaling.attn_factor"),
                      GgufValue(GgufType::F32, scale / (1 + 0.1 * log)));
}

}  // namespace

// Llama 3's scaling and LongRoPE are tensors in GGUF: a divisor for each frequency.
void add_rope_factors(const Json& family, const ModelSettings& settings, Checkpoint& model) {
  const Json& type = settings.find("rope.rope_type");
  if (type == "llama3") add_factors(model, "rope_freqs.weight", llama3_factors(settings));
  if (type == "proportional")
    add_factors(model, "rope_freqs.weight", proportional_factors(settings));
  if (type == "longrope" || type == "su") add_long_rope(settings, model);
  if (family.contains("scales_yarn")) add_yarn_scale(settings, gguf_of(model));
}

}  // namespace graftfs
