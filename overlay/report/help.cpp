#include "overlay/report/help.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/text.h"
#include "codec/scheme.h"
#include "overlay/model/layout/family.h"
#include "overlay/model/merge/method.h"
#include "overlay/plan/mean.h"
#include "overlay/plan/recipe.h"
#include "overlay/report/recipe_schema.h"
#include "overlay/report/table.h"
#include "overlay/steps/step.h"

namespace graftfs {
namespace {

using HelpRows = std::vector<std::pair<std::string, std::string>>;

// Blocks with a blank line between them. A row is indented by two spaces, and an example by four.
class HelpPage {
 public:
  explicit HelpPage(const Terminal& terminal) : terminal_(terminal) {}

  HelpPage& prose(std::string_view text) { return block(terminal_.wrap("", text)); }

  HelpPage& example(std::string_view text) {
    std::string lines;
    for (const std::string_view line : split_at(text, "\n")) lines += fmt::format("    {}\n", line);
    return block(lines);
  }

  HelpPage& rows(const HelpRows& rows) {
    size_t width = 0;
    for (const auto& row : rows) width = std::max(width, row.first.size() + 2);
    std::string lines;
    for (const auto& [name, text] : rows)
      lines += terminal_.wrap(fmt::format("  {:{}}", name, width), text, Colour::Bold);
    return block(lines);
  }

  HelpPage& keys(const RecipeKeys& keys) {
    HelpRows listed;
    for (const RecipeKey& key : keys) {
      std::string takes(kind_in_words(key.takes));
      if (!key.choices.empty()) takes = fmt::format("one of {}", fmt::join(key.choices, ", "));
      if (!key.listed_by.empty()) takes = fmt::format("see `graftfs {}`", key.listed_by);
      if (key.fallback != kOptional)
        takes += fmt::format("; {}{}", key.fallback == kRequired ? "" : "default ", key.fallback);
      listed.emplace_back(key.name, fmt::format("{} ({})", key.help, takes));
    }
    return rows(listed);
  }

  HelpPage& block(const std::string& lines) {
    text_ += (text_.empty() ? "" : "\n") + lines;
    return *this;
  }

  const std::string& text() const { return text_; }

 private:
  const Terminal& terminal_;
  std::string text_;
};

void explain_step(const Step& step, HelpPage& page) {
  RecipeKeys keys = step.keys;
  keys.push_back(optional_key());
  page.prose(fmt::format("{}.", step.summary))
      .block(fmt::format("  - {}: {}\n", step.name, step.example))
      .keys(keys);
  if (step.form == Step::Form::KeysOrShort)
    page.prose(fmt::format("A value that is not a map stands for `{}`.", keys.front().name));
}

void explain_recipe(HelpPage& page) {
  const DocumentKeys& keys = document_keys();
  page.prose("A recipe is a YAML or JSON file with one view, or with several under `views`.")
      .example("from: ./finetune\nsteps:\n  - lora: ./adapter\n  - quantize: fp8")
      .prose("A view has these keys:")
      .keys(keys.view)
      .prose("A source is a path, a Hub id, `view:NAME`, or a map with these keys:")
      .keys(keys.source)
      .prose("`architecture` describes a model that graftfs does not know:")
      .keys(keys.architecture);
}

void explain_output(HelpPage& page) {
  page.prose("`output`, in a view of a recipe, says how the model is laid out in files.")
      .example("from: ./base\noutput: {shard_size: 2GB, card: true}")
      .keys(document_keys().output)
      .prose("`graftfs export TARGET DIR` writes those files to disk.");
}

void explain_sweep(HelpPage& page) {
  page.prose(
          "`each` turns one view of a recipe into many. Each is a folder of the mount, and none is "
          "computed until it is read.")
      .example(
          "views:\n  \"scale-${s}\":\n    each: {s: [0.5, 1]}\n    from: ./base\n"
          "    steps: [{lora: {from: ./adapter, scale: \"${s}\"}}]")
      .prose(
          "A name takes a list, a range such as \"0-29\", or the folders that match a pattern, as "
          "in {folders: \"./out/checkpoint-*\"}. "
          "Several names give every combination. `--set s=0.7` replaces a name's values, `--view "
          "NAME` chooses one view, "
          "and `mount --watch` shows new folders as they are saved.");
}

std::string method_text(const MergeMethod& method) {
  using Base = MergeMethod::Base;
  std::string models = count_of(method.least_models, "model");
  if (method.most_models > method.least_models)
    models = method.least_models > 1 ? models + " or more" : "any models";
  std::vector<std::string> parameters;
  for (const MergeParameter& each : method.parameters) {
    std::string& text = parameters.emplace_back(each.name);
    if (!each.fallback) continue;
    text += each.type == MergeParameter::Type::Flag ? fmt::format("={}", *each.fallback != 0)
                                                    : fmt::format("={:g}", *each.fallback);
  }
  return fmt::format("{}{}; {}", models,
                     method.base == Base::Required   ? " and a base"
                     : method.base == Base::Optional ? ", with or without a base"
                                                     : "",
                     fmt::join(parameters, ", "));
}

void explain_merge(HelpPage& page) {
  HelpRows methods;
  for (const MergeMethod& method : merge_methods())
    methods.emplace_back(method.name, method_text(method));
  page.prose("A mergekit config is a target or a source as it is, and is merged as it is read.")
      .example(
          "graftfs run ties.yaml --quantize fp8 -- vllm serve {}\ngraftfs export ties.yaml "
          "./merged")
      .prose("These are the values of `merge_method`, with their parameters and defaults:")
      .rows(methods)
      .prose("`from: {mean: [./a, ./b]}` in a recipe averages models. It has these keys:")
      .keys(mean_keys().source)
      .prose("To merge an adapter, see `graftfs help lora`.");
}

// Schemes that are described alike share a row.
HelpRows scheme_rows(bool only_gguf) {
  HelpRows rows;
  for (const std::string_view name : scheme_names()) {
    const SchemeEntry& scheme = find_scheme(name);
    const bool is_gguf = scheme.family == SchemeFamily::Ggml;
    if (only_gguf && !is_gguf) continue;
    const std::string loaders = scheme.is_projector                  ? "llama.cpp (vision)"
                                : is_gguf                            ? "llama.cpp"
                                : scheme.family == SchemeFamily::Mlx ? "mlx-lm"
                                                                     : "vLLM, SGLang, transformers";
    if (rows.empty() || rows.back().first != loaders)
      rows.emplace_back(loaders, name);
    else
      rows.back().second += fmt::format(", {}", name);
  }
  return rows;
}

void explain_quantization(HelpPage& page) {
  page.prose("These are the schemes of `quantize`, by the loaders that read them:")
      .rows(scheme_rows(false))
      .prose(
          "`same` gives decoded weights the form that they had. `graftfs schemes TARGET` compares "
          "the size and error of every scheme on your model.");
}

void explain_gguf(HelpPage& page) {
  page.prose(
          "A scheme that starts with gguf- converts a model for llama.cpp and Ollama. Other steps "
          "go before it.")
      .example(
          "graftfs run ./base --quantize gguf-q4_k_m -- llama-server -m {}/model.gguf\n"
          "graftfs export ./base tuned.gguf --lora ./adapter --quantize gguf-q8_0")
      .rows(scheme_rows(true))
      .prose("These families can be converted:")
      .rows({{"model_type", fmt::format("{}", fmt::join(gguf_model_types(), ", "))}})
      .prose(
          "A GGUF file is a target too. `--dequantize --lora ./adapter --quantize same` merges an "
          "adapter into it, `output: {metadata: {KEY: VALUE}}` in a recipe sets its keys, and "
          "`--base MODEL` turns "
          "it into safetensors.");
}

std::string code_text(const Code& code) {
  return fmt::format(
      "{}.{}{}", code.meaning, code.fails_for ? " `--for` refuses it." : "",
      code.is_allowable && code.severity != Severity::Error ? " It can be allowed." : "");
}

constexpr std::pair<Severity, std::string_view> kSeverityHeadings[] = {
    {Severity::Error, "A view is refused for this, unless `--allow CODE` makes it a warning:"},
    {Severity::Warning, "This is a warning of a broken view, which `--strict` refuses:"},
    {Severity::Advice, "This is a warning that `--strict` lets pass:"},
    {Severity::Note, "Only `plan` shows this:"}};

// An empty name stands for all.
void explain_codes(std::string_view name, HelpPage& page) {
  for (const auto& [severity, heading] : kSeverityHeadings) {
    HelpRows rows;
    for (const Code& code : code::kAll)
      if (code.severity == severity && (name.empty() || code.name == name))
        rows.emplace_back(code.name, code_text(code));
    if (!rows.empty()) page.prose(heading).rows(rows);
  }
}

struct HelpTopic {
  std::string_view name;
  void (*explain)(HelpPage&);
};

constexpr HelpTopic kHelpTopics[] = {{"recipe", explain_recipe},
                                     {"output", explain_output},
                                     {"merge", explain_merge},
                                     {"sweep", explain_sweep},
                                     {"quantization", explain_quantization},
                                     {"gguf", explain_gguf},
                                     {"codes", [](HelpPage& page) { explain_codes("", page); }}};

bool has_key_named(const RecipeKeys& keys, std::string_view name) {
  return std::ranges::count(keys, name, &RecipeKey::name) > 0;
}

}  // namespace

std::string steps_help(const Terminal& terminal) {
  Table table({{""}, {""}});
  for (const Step& step : all_steps())
    table.add({std::string(step.name), std::string(step.summary)});
  return table.render(terminal) + "\n`graftfs steps NAME` shows the keys of one.\n";
}

Candidates help_topics() {
  Candidates names;
  for (const HelpTopic& topic : kHelpTopics) names.push_back(topic.name);
  return names;
}

Candidates help_names() {
  Candidates names = help_topics();
  for (const Step& step : all_steps()) names.push_back(step.name);
  for (const Code& code : code::kAll) names.push_back(code.name);
  return names;
}

std::string help_on(const std::string& name, const Terminal& terminal) {
  HelpPage page(terminal);
  if (const auto* topic = std::ranges::find(kHelpTopics, name, &HelpTopic::name);
      topic != std::end(kHelpTopics))
    topic->explain(page);
  else if (std::ranges::count(code::kAll, name, &Code::name) > 0)
    explain_codes(name, page);
  else
    explain_step(find_step(Node::of_text(name, "steps")), page);
  return page.text();
}

std::string advice_on_recipe_word(std::string_view flag) {
  std::string word(flag.substr(std::min(flag.find_first_not_of('-'), flag.size())));
  std::ranges::replace(word, '-', '_');
  Candidates owners;
  for (const Step& step : all_steps()) {
    if (step.name == word)
      return fmt::format("; give that step as in --step '{}: {}'", word, step.example);
    if (has_key_named(step.keys, word)) owners.push_back(step.name);
  }
  if (has_key_named(document_keys().output, word))
    return fmt::format("; `{}` is a key of a recipe's `output`; see `graftfs help output`", word);
  if (owners.empty()) return "";
  return fmt::format("; `{0}` is a key of {1}, as in --step '{2}: {{..., {0}: ...}}'", word,
                     fmt::join(owners, ", "), owners.back());
}

}  // namespace graftfs
