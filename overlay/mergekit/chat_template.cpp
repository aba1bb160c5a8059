#include "overlay/mergekit/chat_template.h"

#include <algorithm>

#include "overlay/model/tokenizer.h"
#include "overlay/suggestion.h"

namespace graftfs {
namespace {

// The prompt formats that configs ask for by name.
constexpr std::pair<std::string_view, std::string_view> kNamedTemplates[] = {{"alpaca", R"(
{%- set headings = {'user': 'Instruction', 'assistant': 'Response', 'user_context': 'Input'} -%}
{%- for turn in messages if turn.role == 'system' -%}
  {{ turn.content | trim if loop.last }}
{%- endfor -%}
{{ '\n\n' }}
{%- for turn in messages if turn.role in headings -%}
  {{ '### ' ~ headings[turn.role] ~ ':\n' ~ turn.content | trim ~ ('' if loop.last else '\n\n') }}
{%- endfor -%}
{{ '\n\n### Response:\n' if add_generation_prompt and messages[-1].role != 'assistant' }})"},
                                                                             {"chatml", R"(
{%- for turn in messages -%}
  {{ '<|im_start|>' ~ turn.role ~ '\n' ~ turn.content ~ '<|im_end|>\n' }}
{%- endfor -%}
{{ '<|im_start|>assistant\n' if add_generation_prompt }})"},
                                                                             {"exaone", R"(
{{- '[|system|][|endofturn|]\n' if messages[0].role != 'system' }}
{%- for turn in messages -%}
  {{ '[|' ~ turn.role ~ '|]' ~ turn.content ~ ('' if turn.role == 'user' else '[|endofturn|]') ~ '\n' }}
{%- endfor -%}
{{ '[|assistant|]' if add_generation_prompt }})"},
                                                                             {"llama3", R"(
{{- bos_token }}
{%- for turn in messages -%}
  {{ '<|start_header_id|>' ~ turn.role ~ '<|end_header_id|>\n\n' ~ turn.content | trim ~ '<|eot_id|>' }}
{%- endfor -%}
{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' if add_generation_prompt }})"},
                                                                             {"mistral", R"(
{%- set system = messages[0].content ~ '\n\n' if messages[0].role == 'system' else '' -%}
{{ bos_token }}
{%- for turn in messages[1 if system else 0:] -%}
  {%- if turn.role != ['user', 'assistant'][loop.index0 % 2] -%}
    {{ raise_exception('The user and the assistant must take turns.') }}
  {%- elif turn.role == 'user' -%}
    {{ ' [INST] ' ~ (system if loop.first else '') ~ turn.content ~ ' [/INST]' }}
  {%- else -%}
    {{ ' ' ~ turn.content ~ eos_token }}
  {%- endif -%}
{%- endfor -%})"}};

// If templates are equally common, the earliest model's wins.
std::string commonest_template(const Members& members) {
  constexpr const char* kSpace = " \t\r\n";
  std::vector<std::string> texts;
  for (const Member& member : members) {
    std::string text = chat_template_of(member.model);
    text.erase(text.find_last_not_of(kSpace) + 1).erase(0, text.find_first_not_of(kSpace));
    if (!text.empty()) texts.push_back(std::move(text));
  }
  if (texts.empty()) return "";
  return std::ranges::max(texts, {},
                          [&](const std::string& text) { return std::ranges::count(texts, text); });
}

std::string template_for(const Node& choice, const Members& members) {
  if (choice.text() == "auto") return commonest_template(members);
  if (contains(choice.text(), "{")) return choice.text();
  std::vector<std::string_view> names{"auto"};
  for (const auto& [name, text] : kNamedTemplates) {
    if (name == choice.text()) return std::string(text.substr(1));
    names.push_back(name);
  }
  choice.refuse("chat_template '{:.80}' is no Jinja template and no known name{}", choice.text(),
                suggestion(choice.text(), names));
}

}  // namespace

void choose_chat_template(const Node& choice, const Members& members, Checkpoint& model,
                          StepContext& context) {
  const std::string text = template_for(choice, members);
  if (text.empty()) {
    context.report(code::kStepNote, "none of the models has a chat template");
    return;
  }
  // Loaders differ in which of these files they read first, so none may keep the old template.
  model.files["chat_template.jinja"] = {nullptr, inline_data(text)};
  for (const char* file : {"tokenizer_config.json", "chat_template.json"}) {
    if (!model.files.contains(file)) continue;
    Json settings = model.read_json(file);
    if (!settings.is_object()) fail("{}: not a JSON object", file);
    settings["chat_template"] = text;
    model.write_json(settings, file);
  }
}

}  // namespace graftfs
