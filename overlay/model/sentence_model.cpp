#include "overlay/model/sentence_model.h"

#include "base/error.h"
#include "base/text.h"
#include "overlay/model/names.h"

namespace graftfs {
namespace {

constexpr std::string_view kSentenceConfigFile = "config_sentence_transformers.json";
constexpr std::string_view kSentenceInputFile = "sentence_bert_config.json";

Json read_sentence_config(const Checkpoint& model, std::string_view file) {
  Json config = model.read_json(file);
  if (!config.is_object()) fail("{}: not a JSON object", file);
  return config;
}

SentenceModule read_sentence_module(const Checkpoint& model, const Json& entry) {
  const std::string type = text_at(entry, "type");
  if (type.empty()) fail("{}: a module has no type", kSentenceModulesFile);
  std::string folder = (Path(text_at(entry, "path")) / "").lexically_normal();
  if (folder == "./") folder.clear();
  const std::string kind(type.starts_with("sentence_transformers.") ? leaf_of(type) : type);
  const std::string file = folder + std::string(folder.empty() ? kSentenceInputFile : kConfigFile);
  return {kind, folder, read_sentence_config(model, file)};
}

}  // namespace

SentenceModel read_sentence_model(const Checkpoint& model) {
  SentenceModel result;
  if (!model.files.contains(kSentenceModulesFile)) return result;
  const Json modules = model.read_json(kSentenceModulesFile);
  if (!modules.is_array()) fail("{}: not a JSON list", kSentenceModulesFile);
  for (const Json& entry : modules) result.modules.push_back(read_sentence_module(model, entry));

  const Json config = read_sentence_config(model, kSentenceConfigFile);
  for (const auto& [name, prompt] : value_at(config, "prompts").items())
    if (prompt.is_string() && !prompt.get_ref<const std::string&>().empty())
      result.prompts.emplace(name, prompt.get<std::string>());
  if (const auto found = result.prompts.find(text_at(config, "default_prompt_name"));
      found != result.prompts.end())
    result.default_prompt = found->second;
  if (const Json& width = value_at(config, "truncate_dim"); width.is_number_unsigned())
    result.truncated_width = width.get<uint64_t>();
  return result;
}

std::vector<std::string> pooling_modes(const SentenceModule& pooling) {
  std::vector<std::string> modes;
  // It is one name, or a list of them. Older versions have a flag for each mode instead.
  for (const Json& mode : value_at(pooling.config, "pooling_mode"))
    modes.push_back(mode.is_string() ? mode.get<std::string>() : mode.dump());
  if (!modes.empty()) return modes;
  for (const auto& [flag, mode] : {std::pair{"pooling_mode_cls_token", "cls"},
                                   {"pooling_mode_max_tokens", "max"},
                                   {"pooling_mode_mean_tokens", "mean"},
                                   {"pooling_mode_mean_sqrt_len_tokens", "mean_sqrt_len_tokens"},
                                   {"pooling_mode_weightedmean_tokens", "weightedmean"},
                                   {"pooling_mode_lasttoken", "lasttoken"}})
    if (const Json& value = value_at(pooling.config, flag);
        value == (value.is_boolean() ? Json(true) : Json(1)))
      modes.emplace_back(mode);
  if (modes.empty()) modes.emplace_back("mean");
  return modes;
}

bool describes_sentence_model(std::string_view file) {
  return is_one_of(file, {kSentenceModulesFile, kSentenceConfigFile, kSentenceInputFile}) ||
         file.ends_with("_Pooling/config.json") || file.ends_with("_Dense/config.json");
}

}  // namespace graftfs
