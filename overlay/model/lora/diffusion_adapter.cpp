// The adapters that are one file without a config: those of Diffusers and of kohya. They are read
// alike, since tools mix the spellings of the two.

#include <re2/re2.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/buffer.h"
#include "base/text.h"
#include "codec/arithmetic.h"
#include "overlay/model/lora/adapter_formats.h"
#include "overlay/model/lora/pipeline_parts.h"

namespace graftfs {
namespace {

constexpr size_t kMaxLoraSettings = 1000;
constexpr std::string_view kAlphaEnding = ".alpha";

constexpr LoraRole kDiffusionRoles[] = {{".lora_A.weight", &AdaptedModule::a},
                                        {".lora_B.weight", &AdaptedModule::b},
                                        {".lora_B.bias", &AdaptedModule::bias},
                                        {".lora_embedding_A", &AdaptedModule::a, true},
                                        {".lora_embedding_B", &AdaptedModule::b, true}};

// Returns the name as Diffusers spells it today.
std::string modern_adapter_key(std::string key) {
  static const std::pair<RE2, const char*> kSpellings[] = {
      {R"(\.self_attn\.to_(q|k|v|out)_lora\.)", R"(.self_attn.\1_proj.lora.)"},
      {R"((\.processor)?\.to_out_lora\.)", ".to_out.0.lora."},
      {R"((\.processor)?\.(to_[qkv]|add_[kv]_proj)_lora\.)", R"(.\2.lora.)"},
      {R"(\.(lora[._]|lora_linear_layer\.)down\.)", ".lora_A."},
      {R"(\.(lora[._]|lora_linear_layer\.)up\.)", ".lora_B."},
      {R"(\.(lora_[AB])\.default(_0)?\.)", R"(.\1.)"}};
  for (const auto& [old, modern] : kSpellings) RE2::Replace(&key, old, modern);
  return key;
}

[[noreturn]] void refuse_other_method(const std::string& name) {
  static const std::pair<RE2, const char*> kMethods[] = {
      {R"(\.hada_)", "LoHa"},
      {R"(\.lokr_)", "LoKr"},
      {R"(\.lora_mid)", "a Tucker decomposition"},
      {"dora_scale|lora_magnitude_vector", "DoRA"},
      {R"(\.oft_)", "OFT"},
      {R"(\.diff(_b)?$)", "a difference of whole tensors"}};
  for (const auto& [mark, method] : kMethods)
    if (RE2::PartialMatch(name, mark))
      fail("the adapter's '{}' belongs to {}, and only plain LoRA is merged from such a file", name,
           method);
  fail(
      "the adapter's '{}' is no part of a plain LoRA; to do without it, `strip` it in a view of "
      "the adapter",
      name);
}

// Diffusers saves PEFT's config of each part in the header, with the part's prefix on every key.
std::map<std::string_view, LoraOptions> read_part_settings(const Checkpoint& source,
                                                           bool is_flattened) {
  const auto text = source.metadata.find(kLoraSettingsKey);
  if (text == source.metadata.end()) return {};
  const Json all = parse_json(text->second, kLoraSettingsKey);
  if (!all.is_object() || all.size() > kMaxLoraSettings)
    fail("{}: not a JSON object of at most {} keys", kLoraSettingsKey, kMaxLoraSettings);
  std::map<std::string_view, Json> configs;
  for (const auto& item : all.items()) {
    const PartName key = cut_at_part(item.key());
    configs[key.part][std::string(key.rest)] = item.value();
  }
  std::map<std::string_view, LoraOptions> settings;
  with_context(kLoraSettingsKey, [&] {
    for (const auto& [part, config] : configs) {
      if (settings.emplace(part, config).first->second.dora)
        fail("use_dora is on, and only plain LoRA is merged from such a file");
      if (is_flattened && !value_at(config, "alpha_pattern").empty())
        fail("alpha_pattern cannot match kohya's names; merge the file that Diffusers saved");
    }
  });
  return settings;
}

template <typename Number>
double stored_number(const std::string& bytes) {
  Number number;
  std::memcpy(&number, bytes.data(), sizeof number);
  return static_cast<double>(number);
}

double read_alpha(const NamedTensor& alpha) {
  const Dtype dtype = alpha.tensor.dtype();
  if (element_count(alpha.tensor.shape()) != 1)
    fail("the adapter's '{}' is {}; it must be one number", alpha.name,
         shape_text(alpha.tensor.shape()));
  const std::string bytes = read_all(*alpha.tensor.data());
  double value = 0;
  if (dtype == Dtype::I64) {
    value = stored_number<int64_t>(bytes);
  } else if (dtype == Dtype::I32) {
    value = stored_number<int32_t>(bytes);
  } else if (dtype == Dtype::F64) {
    value = stored_number<double>(bytes);
  } else if (is_plain_float(dtype)) {
    float wide = 0;
    widen(dtype, bytes_of(bytes), {&wide, 1});
    value = wide;
  } else {
    fail("the adapter's '{}' is {}; it must be BF16, F16, F32, F64, I32 or I64", alpha.name,
         dtype_name(dtype));
  }
  if (!std::isfinite(value)) fail("the adapter's '{}' is not a finite number", alpha.name);
  return value;
}

// Returns the alpha that makes the module's scale alpha / rank. Without a word of it, that is 1.
double find_alpha(const AdaptedModule& module, double rank, const NamedTensor* stored,
                  const LoraOptions* settings) {
  if (settings == nullptr) return stored != nullptr ? read_alpha(*stored) : rank;
  const std::string_view path = cut_at_part(module.path).rest;
  if (settings->rank.of(path) != rank)
    fail("the adapter's '{}' has rank {}, but r and rank_pattern in {} give it {}", module.a->name,
         rank, kLoraSettingsKey, settings->rank.of(path));
  const double alpha = settings->alpha.of(path) * (settings->rank_stabilized ? std::sqrt(rank) : 1);
  if (stored != nullptr && read_alpha(*stored) != alpha)
    fail(
        "the adapter's '{}' is {}, but {} makes it {}; if the latter is right, `strip` \"*.alpha\" "
        "in a view of the adapter",
        stored->name, read_alpha(*stored), kLoraSettingsKey, alpha);
  return alpha;
}

void read_diffusion_adapter(LoraAdapter& adapter, const Checkpoint& source,
                            const ModelLayout& /*layout*/) {
  std::map<std::string, NamedTensor> alphas;  // By module.
  for (const auto& [name, tensor] : source.tensors) {
    if (name.ends_with(kAlphaEnding))
      alphas.emplace(name.substr(0, name.size() - kAlphaEnding.size()), NamedTensor{name, tensor});
    else if (!adapter.add_factor(modern_adapter_key(name), kDiffusionRoles, {name, tensor}))
      refuse_other_method(name);
  }
  const auto settings = read_part_settings(
      source, std::ranges::any_of(adapter.modules, [](const auto& entry) {
        return !contains(entry.first, ".") && cut_at_part(entry.first).has_prefix;
      }));
  for (auto& [path, module] : adapter.modules) {
    flatten_convolution(module);
    check_factors(module);
    const auto rank = static_cast<double>(module.a->tensor.shape()[0]);
    const auto stored = alphas.extract(path);
    const auto own = settings.find(cut_at_part(path).part);
    adapter.options.rank.set(path, rank);
    adapter.options.alpha.set(path, find_alpha(module, rank, stored ? &stored.mapped() : nullptr,
                                               own != settings.end() ? &own->second : nullptr));
  }
  if (!alphas.empty())
    fail("the adapter has '{}' but no factors for that module", alphas.begin()->second.name);
}

bool has_kohya_names(const Checkpoint& source) {
  return std::ranges::any_of(source.tensors, [](const auto& entry) {
    return entry.first.starts_with("lora_") && cut_at_part(entry.first).has_prefix;
  });
}

// PEFT's factors have the same endings, and nothing but their config gives their scale.
bool has_diffusers_names(const Checkpoint& source) {
  return source.metadata.contains(kLoraSettingsKey) ||
         std::ranges::any_of(source.tensors, [&](const auto& entry) {
           const std::string& name = entry.first;
           return is_adapter_factor(name) && !name.starts_with("base_model.") &&
                  (!is_named_as_adapter(source) || name.starts_with("diffusion_model."));
         });
}

}  // namespace

const AdapterFormat kKohyaAdapter{.recognises = has_kohya_names,
                                  .read = read_diffusion_adapter,
                                  .scale_setting = "the tensor `alpha`",
                                  .place = place_in_pipeline};

const AdapterFormat kDiffusersAdapter{
    .recognises = has_diffusers_names,
    .read = read_diffusion_adapter,
    .scale_setting = "the tensor `alpha`, or lora_alpha in lora_adapter_metadata,",
    .place = place_in_pipeline};

}  // namespace graftfs
