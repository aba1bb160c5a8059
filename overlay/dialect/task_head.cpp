#include "overlay/dialect/task_head.h"

#include <re2/re2.h>

#include <algorithm>

#include "base/text.h"
#include "overlay/dialect/tokenizer_files.h"
#include "overlay/model/names.h"

namespace graftfs {
namespace {

constexpr std::string_view kClassifiesText = "SequenceClassification",
                           kAnswersQuestions = "QuestionAnswering",
                           kQuestionPrefix = "transformer.";
constexpr uint64_t kMaxTaskLabels = 100'000;

// A module of a task's class that PEFT does not save by itself, and that a base may lack.
struct UnsavedModule {
  std::string_view task, module, model_types;  // An empty task is any.
};

constexpr UnsavedModule kUnsavedModules[] = {
    {kClassifiesText, "pooler",
     "albert bert canine deberta deberta-v2 ernie fnet gte layoutlm luke markuplm megatron-bert "
     "mobilebert nomic_bert rembert roc_bert squeezebert tapas"},
    {kClassifiesText, "pre_classifier", "distilbert"},
    {kClassifiesText, "sequence_summary", "xlnet"},
    {"", "head", "modernbert modernbert-decoder modernvbert"}};

bool lists_model_type(std::string_view list, const ModelLayout& layout) {
  return std::ranges::count(split_at(list, " "), layout.model_type()) > 0;
}

// For questions, these families' classes call the backbone `transformer`, and read no other name.
bool wraps_backbone_anew(std::string_view task, const ModelLayout& layout) {
  return task == kAnswersQuestions &&
         lists_model_type(
             "arcee diffllama exaone4 llama qwen2 qwen3 qwen3_moe qwen3_next seed_oss smollm3",
             layout);
}

std::string_view root_module_of(std::string_view name) { return name.substr(0, name.find('.')); }

bool is_of_language_head(std::string_view name, const ModelLayout& layout) {
  return layout.is_output_head(name) || name == "decoder.bias" ||
         is_one_of(root_module_of(name),
                   {"lm_head", "cls", "predictions", "sop_classifier", "final_logits_bias",
                    "generator_lm_head", "generator_predictions", "discriminator_predictions",
                    "vocab_transform", "vocab_projector", "vocab_layer_norm", "lm_predictions",
                    "mask_predictions", "pred_layer", "lm_loss"});
}

// Returns "" if the class is unknown.
std::string class_for_task(std::string_view task, const ModelLayout& layout, const Json& given,
                           const LoraOptions& options) {
  const std::string own = layout.model_class(), ending = fmt::format("For{}", task);
  for (const std::string& name :
       {options.base_class, declared_class(given), own,
        std::string(leaf_of(text_at(layout.config(), "auto_map.AutoModel" + ending)))})
    if (contains(name, ending)) return name;
  static const RE2 form(
      R"((\w+?)(?:For[A-Z]\w*|(?:With)?(?:LMHead|Encoder|Base)?Model(?:WithLMHead)?))");
  std::string stem;
  if (!layout.is_described() || !RE2::FullMatch(own, form, &stem)) return "";
  if (layout.model_type().ends_with("_text") && !stem.ends_with("Text")) stem += "Text";
  const bool is_simple =
      task == kAnswersQuestions && lists_model_type("flaubert xlm xlnet", layout);
  return stem + ending + (is_simple ? "Simple" : "");
}

// The adapter's config is often a copy of the base's, so only the head's rows are certain.
void set_task_labels(Json& config, const Json& given, uint64_t count, Diagnostics& diagnostics) {
  const Json& named = value_at(given, "id2label");
  const Json& own = value_at(config, "id2label");
  if (config.contains("num_labels")) config["num_labels"] = count;
  if (given.contains("problem_type")) config["problem_type"] = given.at("problem_type");
  if (named.size() != count && named.size() > 2 && !same_json(named, own))
    diagnostics.report(code::kTaskHead, "the adapter's config.json names {}, but its head has {}",
                       count_of(named.size(), "label"), count_of(count, "row"));
  const bool is_named = named.is_object() && named.size() == count;
  if (is_named ? same_json(named, own) : (own.empty() ? 2 : own.size()) == count) return;
  if (count > kMaxTaskLabels) fail("the adapter's head has over {} labels", kMaxTaskLabels);
  Json::object_t labels, ids;
  for (uint64_t id = 0; id < count; ++id) {
    const std::string key = std::to_string(id);
    const Json label = is_named ? named.value(key, Json()) : Json();
    const std::string text = label.is_string() ? label.get<std::string>() : "LABEL_" + key;
    labels.emplace_back(key, text);
    ids.emplace_back(text, id);
  }
  config["id2label"] = std::move(labels);
  config["label2id"] = std::move(ids);
}

// A decoder classifies the last token that is not padding, and takes no batch without that id.
void set_padding_id(Json& config, const Json& given, const Checkpoint& model,
                    const Checkpoint& source) {
  constexpr const char* kKey = "pad_token_id";
  const Json *trained = find_setting(given, kKey), *own = find_setting(config, kKey);
  std::optional<uint64_t> of_tokenizer = special_token_id(source, "pad_token");
  if (!of_tokenizer && own == nullptr) of_tokenizer = special_token_id(model, "pad_token");
  Json id = of_tokenizer ? Json(*of_tokenizer) : Json();
  if (trained != nullptr && (id.is_null() || own == nullptr || *own != *trained)) id = *trained;
  if (id.is_null() || (own != nullptr && *own == id)) return;
  for (const std::string& section : language_sections(config))
    section_at(config, section)[kKey] = id;
}

void report_unsaved_modules(const Tensors& tensors, std::string_view task,
                            const ModelLayout& layout, Diagnostics& diagnostics) {
  for (const UnsavedModule& row : kUnsavedModules) {
    const auto is_of_it = [&](const auto& entry) {
      return root_module_of(layout.names().without_prefix(entry.first)) == row.module;
    };
    if ((row.task.empty() || row.task == task) && lists_model_type(row.model_types, layout) &&
        std::ranges::none_of(tensors, is_of_it))
      diagnostics.report(code::kTaskHead,
                         "the head needs a `{0}` that neither the model nor the adapter has, so it "
                         "would be random; train with `{0}` in modules_to_save",
                         row.module);
  }
}

// Leaves the backbone, under the name that the task's class has for it, and the adapter's head.
void drop_former_head(Tensors& tensors, const LoraAdapter& adapter, const ModelLayout& layout) {
  const std::string_view task = adapter.options.task;
  const bool is_backbone = layout.predicts_tokens() == false &&
                           layout.model_class().ends_with("Model") &&
                           !layout.is_encoder_decoder() && layout.family().renames.empty();
  const bool is_wrapped = wraps_backbone_anew(task, layout);
  const std::string prefix =
      is_wrapped ? std::string(kQuestionPrefix) : layout.family().prefix + ".";
  for (const auto& [name, tensor] : std::exchange(tensors, {})) {
    const auto module = adapter.modules.find(parent_of(name));
    const bool is_saved = module != adapter.modules.end() && !module->second.replacements.empty();
    if (is_of_language_head(name, layout) || (is_of_any_task_head(name) && !is_saved)) continue;
    // The adapter's own name for a module shows whether it lies outside the backbone.
    const bool is_outside = is_saved && !contains(module->second.path, prefix) &&
                            is_in_task_head(adapter, module->second);
    const bool moves = (is_wrapped || is_backbone) && layout.is_described() && !is_outside;
    add_tensor(tensors, moves ? prefix + std::string(layout.names().without_prefix(name)) : name,
               tensor);
  }
}

}  // namespace

bool is_of_any_task_head(std::string_view name) {
  return is_one_of(root_module_of(name), {"score", "classifier", "qa_outputs", "pre_classifier",
                                          "classification_head", "logits_proj", "qa_classifier"});
}

bool is_in_task_head(const LoraAdapter& adapter, const AdaptedModule& module) {
  return !adapter.options.task.empty() &&
         (adapter.options.saves(module.path) || is_of_any_task_head(module.path));
}

std::optional<uint64_t> count_task_labels(const LoraAdapter& adapter) {
  for (const auto& [path, module] : adapter.modules)
    if (const auto weight = module.replacements.find("weight");
        weight != module.replacements.end() && weight->second.tensor.shape().size() == 2 &&
        is_in_task_head(adapter, module) &&
        (is_one_of(leaf_of(path), {"score", "classifier", "qa_outputs", "logits_proj"}) ||
         (is_of_any_task_head(path) && leaf_of(path) == "out_proj")))
      return weight->second.tensor.shape()[0];
  return std::nullopt;
}

void unwrap_task_modules(LoraAdapter& adapter, const ModelLayout& layout) {
  if (!wraps_backbone_anew(adapter.options.task, layout)) return;
  for (auto& [path, module] : std::exchange(adapter.modules, {}))
    adapter.modules.emplace(
        path.starts_with(kQuestionPrefix) && !contains(layout.model_class(), kAnswersQuestions)
            ? path.substr(kQuestionPrefix.size())
            : path,
        std::move(module));
}

void follow_task_head(Checkpoint& model, const LoraAdapter& adapter, const Checkpoint& source,
                      Diagnostics& diagnostics) {
  const std::string& task = adapter.options.task;
  const ModelLayout layout(model);
  if (task.empty() || layout.config().empty()) return;
  const std::string own = layout.model_class();
  // A class of the model's own, such as a reward model's, has its head already.
  const bool keeps_class =
      contains(own, task) || (contains(own, "Reward") && task == kClassifiesText);
  const std::optional<uint64_t> labels = count_task_labels(adapter);
  if (!labels) {
    if (!keeps_class)
      diagnostics.report(code::kTaskHead,
                         "the adapter is for {}, but has no head that graftfs knows, so the result "
                         "would have a random one; train with the head in modules_to_save",
                         task);
    return;
  }
  const Json given = source.read_json();
  Json config = model.read_json();
  set_task_labels(config, given, *labels, diagnostics);
  if (task == kClassifiesText) set_padding_id(config, given, model, source);
  const std::string name = keeps_class ? own : class_for_task(task, layout, given, adapter.options);
  if (name.empty()) {
    diagnostics.report(code::kTaskHead,
                       "the adapter is for {}, but graftfs cannot tell this model's class for "
                       "that; put a config.json with its `architectures` beside the adapter",
                       task);
  } else if (!keeps_class) {
    drop_former_head(model.tensors, adapter, layout);
    report_unsaved_modules(model.tensors, task, layout, diagnostics);
    config["architectures"] = Json::array({name});
    diagnostics.report(code::kStepNote, "the model is now a {} with {}", name,
                       count_of(*labels, "label"));
  }
  model.write_json(config);
}

}  // namespace graftfs
