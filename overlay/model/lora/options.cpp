#include "overlay/model/lora/options.h"

#include <re2/re2.h>

#include <algorithm>
#include <cctype>
#include <cmath>
#include <set>

#include "base/error.h"
#include "overlay/source/file_names.h"

namespace graftfs {
namespace {

constexpr double kDefaultRankAndAlpha = 8;
constexpr size_t kMaxLoraExpressions = 1000;
constexpr size_t kMaxModulesToSave = 10'000;
constexpr std::pair<std::string_view, std::string_view> kTasksWithHeads[] = {
    {"SEQ_CLS", "SequenceClassification"},
    {"TOKEN_CLS", "TokenClassification"},
    {"QUESTION_ANS", "QuestionAnswering"}};

bool is_known_lora_option(std::string_view key) {
  static const std::set<std::string_view> known = {
      // These decide the merge.
      "alpha_pattern", "ensure_weight_tying", "fan_in_fan_out", "init_lora_weights", "lora_alpha",
      "lora_bias", "modules_to_save", "peft_type", "r", "rank_pattern", "target_parameters",
      "task_type", "trainable_token_indices", "use_dora", "use_rslora",
      // These chose what was trained, which the adapter's tensors show.
      "bias", "exclude_modules", "layers_pattern", "layers_to_transform", "modules_to_tie",
      "target_modules", "target_modules_to_tie",
      // These are records, or matter only in training or with an option that is refused.
      "astra_config", "auto_mapping", "base_model_name_or_path", "corda_config", "eva_config",
      "inference_mode", "loftq_config", "lora_dropout", "lora_ga_config", "megatron_config",
      "megatron_core", "merge_weights", "peft_version", "qalora_group_size", "revision",
      "runtime_config"};
  // Trainers add keys of their own, which PEFT ignores.
  static const RE2 record(
      "(_|unsloth|axolotl|swift|lorap|training|dataset|wandb|base_model).*|.*(_version|_dtype)");
  return known.contains(key) || RE2::FullMatch({key.data(), key.size()}, record);
}

// PEFT writes an option that is not in use as null, false or an empty collection.
bool is_switched_off(const Json& value) { return value.empty() || value == false; }

const Json* lora_option(const Json& config, std::string_view key) {
  const Json* value = find_path(config, key);
  return value != nullptr && !value->is_null() ? value : nullptr;
}

bool lora_flag(const Json& config, std::string_view key) {
  const Json* value = lora_option(config, key);
  if (value == nullptr) return false;
  if (!value->is_boolean()) fail("'{}' must be true or false", key);
  return value->get<bool>();
}

std::string lora_text(const Json& config, std::string_view key, const char* otherwise) {
  const Json* value = lora_option(config, key);
  if (value == nullptr) return otherwise;
  if (!value->is_string()) fail("'{}' must be text", key);
  return value->get<std::string>();
}

double lora_number(const Json& value, std::string_view key) {
  if (!value.is_number() || !std::isfinite(value.get<double>()))
    fail("'{}' must be a finite number", key);
  return value.get<double>();
}

// Some initializations, such as PiSSA, subtract the adapter's first value from the base weights.
void check_lora_initialization(const Json& config) {
  static const std::set<std::string_view> keep_the_base = {"eva", "gaussian", "mica", "nora",
                                                           "orthogonal"};
  const Json* method = lora_option(config, "init_lora_weights");
  if (method == nullptr || method->is_boolean()) return;
  const std::string name = lora_text(config, "init_lora_weights", "");
  if (!keep_the_base.contains(name))
    fail(
        "init_lora_weights '{}' is not implemented, since it changes the base weights; save "
        "the adapter as plain LoRA with PEFT's path_initial_model_for_weight_conversion",
        name);
}

void check_lora_options(const Json& config) {
  if (const std::string type = lora_text(config, "peft_type", "LORA"); type != "LORA")
    fail("peft_type '{}' is not implemented; only LORA can be merged", type);
  check_lora_initialization(config);
  for (const auto& option : config.items())
    if (!is_known_lora_option(option.key()) && !is_switched_off(option.value()))
      fail("the option '{}' is not implemented; merge this adapter with PEFT", option.key());
}

std::vector<std::string> lora_names(const Json& config, std::string_view key) {
  const Json* names = lora_option(config, key);
  if (names == nullptr) return {};
  if (names->size() > kMaxModulesToSave || !std::ranges::all_of(*names, &Json::is_string))
    fail("'{}' must be a list of at most {} names", key, kMaxModulesToSave);
  return {names->begin(), names->end()};
}

bool is_plain_module_path(std::string_view text) {
  return std::ranges::all_of(
      text, [](unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c == '.'; });
}

}  // namespace

PerModuleSetting::PerModuleSetting(const Json& config, std::string_view key,
                                   std::string_view pattern_key) {
  const Json* usual = lora_option(config, key);
  usual_ = usual != nullptr ? lora_number(*usual, key) : kDefaultRankAndAlpha;
  const Json* patterns = lora_option(config, pattern_key);
  if (patterns == nullptr) return;
  if (!patterns->is_object()) fail("'{}' must map modules to numbers", pattern_key);

  for (const auto& exception : patterns->items()) {
    const size_t place = exceptions_.size();
    exceptions_.push_back(lora_number(exception.value(), exception.key()));
    if (is_plain_module_path(exception.key())) {
      names_.emplace(exception.key(), place);
      continue;
    }
    if (expressions_.size() == kMaxLoraExpressions)
      fail("'{}' has more than {} regular expressions; list modules by name", pattern_key,
           kMaxLoraExpressions);
    with_context(fmt::format("'{}'", pattern_key), [&] {
      expressions_.emplace_back(Pattern(R"(re:(?:.*\.)?(?:)" + exception.key() + ")"), place);
    });
  }
}

double PerModuleSetting::of(std::string_view module) const {
  if (const auto own = own_.find(module); own != own_.end()) return own->second;
  size_t first = exceptions_.size();
  for (size_t start = 0; start < module.size(); ++start) {
    if (start > 0 && module[start - 1] != '.') continue;
    if (const auto found = names_.find(module.substr(start)); found != names_.end())
      first = std::min(first, found->second);
  }
  for (const auto& [expression, place] : expressions_)
    if (place < first && expression.matches(module)) first = place;
  return first < exceptions_.size() ? exceptions_[first] : usual_;
}

LoraOptions::LoraOptions(const Json& config)
    : rank(config, "r", "rank_pattern"),
      alpha(config, "lora_alpha", "alpha_pattern"),
      rank_stabilized(lora_flag(config, "use_rslora")),
      dora(lora_flag(config, "use_dora")),
      has_bias(lora_flag(config, "lora_bias")),
      fan_in_fan_out(lora_flag(config, "fan_in_fan_out")),
      keeps_tie(lora_flag(config, "ensure_weight_tying")) {
  check_lora_options(config);
  base_class = text_at(config, "auto_mapping.base_model_class");
  const std::string task_type = lora_text(config, "task_type", "");
  for (const auto& [type, ending] : kTasksWithHeads)
    if (task_type == type || (task_type.empty() && base_class.ends_with(ending))) task = ending;
  unsigned major = 0, minor = 0;
  RE2::PartialMatch(lora_text(config, "peft_version", ""), R"(^(\d+)\.(\d+))", &major, &minor);
  knows_stack_axes = major > 0 || minor >= 19;
  modules_to_save = lora_names(config, "modules_to_save");
  target_parameters = lora_names(config, "target_parameters");
  if (const Json* indices = lora_option(config, "trainable_token_indices"))
    token_indices = *indices;
}

std::vector<uint64_t> LoraOptions::trained_tokens(std::string_view module) const {
  const Json* indices = token_indices.is_array() ? &token_indices : nullptr;
  if (token_indices.is_object())
    for (const auto& item : token_indices.items())
      if (module.ends_with(item.key())) indices = &item.value();
  if (indices == nullptr) return {};
  if (!indices->is_array() || !std::ranges::all_of(*indices, &Json::is_number_unsigned))
    fail("{}: 'trainable_token_indices' must list the numbers of tokens", kAdapterConfigFile);
  return indices->get<std::vector<uint64_t>>();
}

Json as_peft_config(const Json& mlx_config) {
  const std::string type = lora_text(mlx_config, "fine_tune_type", "lora");
  if (type == "full") return Json::object();
  if (type != "lora" && type != "dora") fail("fine_tune_type '{}' is not implemented", type);
  const auto number = [&](std::string_view path) {
    const Json* value = lora_option(mlx_config, path);
    return lora_number(value != nullptr ? *value : Json(), path);
  };
  const double rank = number("lora_parameters.rank");
  return {{"r", rank},
          {"lora_alpha", rank * number("lora_parameters.scale")},
          {"use_dora", type == "dora"}};
}

double LoraOptions::scale_of(std::string_view module) const {
  const double r = rank.of(module);
  return alpha.of(module) / (rank_stabilized ? std::sqrt(r) : r);
}

bool LoraOptions::saves(std::string_view module) const {
  const std::string path = fmt::format(".{}.", module);
  return std::ranges::any_of(modules_to_save, [&](const std::string& name) {
    return path.find(fmt::format(".{}.", name)) != std::string::npos;
  });
}

}  // namespace graftfs
