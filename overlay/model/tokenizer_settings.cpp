#include "overlay/model/tokenizer_settings.h"

#include <re2/re2.h>

#include "base/error.h"
#include "base/text.h"

namespace graftfs {
namespace {

// A token is written as its text, or as an object that has the text.
Json token_content(const Json& token) {
  return token.is_object() ? value_at(token, "content") : token;
}

AddedToken described_token(const auto& token, bool is_in_config) {
  const bool is_special = token.value("special", false);
  return {token.at("content"),
          is_special,
          is_in_config,
          token.value("lstrip", false),
          token.value("rstrip", false),
          token.value("single_word", false),
          token.value("normalized", !is_special)};
}

std::map<uint64_t, AddedToken> gather_added_tokens(const Checkpoint& model, const Json& config,
                                                   const nlohmann::json& structure) {
  std::map<uint64_t, AddedToken> added;
  const Json listed = model.read_json("added_tokens.json");
  for (const auto& [text, id] : listed.items()) added[id] = {text};
  const Json described = config.value("added_tokens_decoder", Json::object());
  for (const auto& [id, token] : described.items())
    added[parse_unsigned(id).value_or(UINT64_MAX)] = described_token(token, true);
  // Where the files disagree on a token's text, transformers trusts tokenizer.json.
  for (const nlohmann::json& token : structure.value("added_tokens", nlohmann::json::array()))
    if (AddedToken& known = added[token.at("id")];
        !known.is_in_config || token.at("content") != known.text)
      known = described_token(token, false);
  return added;
}

TextFrame frame_of_template(const nlohmann::json& step) {
  TextFrame frame;
  size_t texts = 0;
  for (const nlohmann::json& item : step.at("single")) {
    if (item.contains("Sequence")) {
      ++texts;
      continue;
    }
    const std::string name = item.at("SpecialToken").at("id");
    std::vector<Json>& side = texts == 0 ? frame.before : frame.after;
    for (const uint64_t id : step.at("special_tokens").at(name).at("ids")) side.emplace_back(id);
  }
  frame.is_understood = texts == 1;
  return frame;
}

TextFrame frame_of_post_processor(const nlohmann::json& structure) {
  TextFrame frame;
  size_t framing_steps = 0;
  for (const nlohmann::json& step : tokenizer_steps(structure, "post_processor")) {
    const std::string type = step.value("type", "");
    if (type == "ByteLevel") continue;
    ++framing_steps;
    if (type == "TemplateProcessing") {
      frame = frame_of_template(step);
    } else if (type == "RobertaProcessing" || type == "BertProcessing") {
      frame.before.emplace_back(step.at("cls").at(1).get<uint64_t>());
      frame.after.emplace_back(step.at("sep").at(1).get<uint64_t>());
    } else {
      frame.is_understood = false;
    }
  }
  // A second step takes the first one's parts for several texts.
  if (framing_steps > 1) frame.is_understood = false;
  return frame;
}

TextFrame frame_of_flags(const TokenizerSettings& settings) {
  const auto side = [&](std::string_view role) {
    std::vector<Json> tokens;
    if (Json token = settings.special_token(role);
        !token.is_null() && value_at(settings.config, fmt::format("add_{}_token", role)) == true)
      tokens.push_back(std::move(token));
    return tokens;
  };
  return {side("bos"), side("eos")};
}

void flatten_steps(const nlohmann::json& step, std::vector<nlohmann::json>& steps) {
  if (!step.is_object()) return;
  if (step.value("type", "") != "Sequence") return steps.push_back(step);
  for (const nlohmann::json& member : step)
    if (member.is_array())
      for (const nlohmann::json& inner : member) flatten_steps(inner, steps);
}

ChatTemplates templates_under_key(const Json& file) {
  ChatTemplates templates;
  const Json& given = value_at(file, "chat_template");
  if (given.is_string()) templates["default"] = given;
  if (given.is_object())
    for (const auto& [name, text] : given.items()) templates[name] = text;
  if (given.is_array())
    for (const Json& named : given) templates[named.at("name")] = named.at("template");
  return templates;
}

}  // namespace

Json TokenizerSettings::special_token(std::string_view role) const {
  const Json text = token_content(value_at(config, fmt::format("{}_token", role)));
  return text.is_string() ? text : Json();
}

std::vector<std::string> TokenizerSettings::named_tokens() const {
  std::vector<std::string> texts;
  const auto take = [&](const Json& token) {
    if (const Json text = token_content(token); text.is_string()) texts.push_back(text);
  };
  for (const auto& [key, value] : config.items()) {
    if (key.ends_with("_token")) take(value);
    if (key.ends_with("_special_tokens"))
      for (const Json& token : value) take(token);
  }
  return texts;
}

TokenizerSettings read_tokenizer_settings(const Checkpoint& model,
                                          const nlohmann::json& structure) {
  TokenizerSettings settings;
  settings.config = model.read_json(kTokenizerConfigFile);
  settings.added = gather_added_tokens(model, settings.config, structure);
  // The older file overrules a config that has no table of added tokens.
  const bool is_overruled = !settings.config.contains("added_tokens_decoder");
  const Json older = model.read_json("special_tokens_map.json");
  for (const auto& [key, token] : older.items())
    if (is_overruled || !settings.config.contains(key)) settings.config[key] = token;
  settings.frame =
      structure.empty() ? frame_of_flags(settings) : frame_of_post_processor(structure);
  return settings;
}

std::vector<nlohmann::json> tokenizer_steps(const nlohmann::json& structure,
                                            const char* component) {
  std::vector<nlohmann::json> steps;
  flatten_steps(structure.value(component, nlohmann::json()), steps);
  return steps;
}

ChatTemplates tokenizer_chat_templates(const Checkpoint& model) {
  static const RE2 further(R"(additional_chat_templates/([^/]+)\.jinja)");
  ChatTemplates templates;
  for (const auto& [path, file] : model.files) {
    std::string name = "default";
    if (path != "chat_template.jinja" && !RE2::FullMatch(path, further, &name)) continue;
    const DataPtr data = file.open(path);
    const std::string bytes = read_small_file(*data, data->origin());
    templates[name] = with_context(data->origin(), [&] { return as_text_file(bytes); });
  }
  return templates.empty() ? templates_under_key(model.try_read_json(kTokenizerConfigFile))
                           : templates;
}

ChatTemplates chat_templates(const Checkpoint& model) {
  ChatTemplates templates = tokenizer_chat_templates(model);
  return templates.empty() ? templates_under_key(model.read_json("chat_template.json")) : templates;
}

}  // namespace graftfs
