#include <string>
#include <utility>
#include <vector>

#include "base/text.h"
#include "overlay/model/lora/merge_target.h"
#include "overlay/recipe/numbers.h"
#include "overlay/recipe/selection.h"
#include "overlay/steps/lora_saved.h"

namespace graftfs {
namespace {

void rename_adapter_modules(LoraAdapter& adapter, const Node& mapping, StepContext& context) {
  // Modules stand in as tensors, so that patterns match and complain as in every other step.
  Tensors paths;
  for (const auto& [path, module] : adapter.modules)
    paths.emplace(path, module.any_tensor().tensor);
  decltype(adapter.modules) renamed;
  for (const auto& [from, to] : map_names(paths, mapping, context))
    if (!renamed.emplace(to, std::move(adapter.modules.extract(from).mapped())).second)
      mapping.refuse("two modules of the adapter would be called '{}'", to);
  adapter.modules.merge(renamed);
  if (!renamed.empty())
    mapping.refuse("two modules of the adapter would be called '{}'", renamed.begin()->first);
}

void untie_if_changed(Checkpoint& model, const Architecture& architecture, const Ties& ties,
                      const LoraAdapter& adapter, const std::vector<LoraTarget>& targets,
                      SavedTensors& saved, const Node& where, StepContext& context) {
  std::set<std::string> merged;
  for (const LoraTarget& target : targets)
    for (const Site& site : target.sites) merged.insert(site.tensors.front());
  const bool guessed = !ties.unstored(model.tensors).empty();
  if (!untie_for_adapter(model, architecture, ties, merged, saved, adapter.options.keeps_tie))
    return;
  context.note("untied the output head from the embedding, since the adapter changes one");
  if (keeps_tie_flag(architecture))
    context.advise(where,
                   "this family needs tie_word_embeddings on, so vLLM 0.36 and other loaders that "
                   "go by the flag will ignore the untied head");
  if (const auto guess = architecture.guess("the tied head is " + ties.groups().front().back());
      guess && guessed)
    context.advise(where, *guess);
}

Checkpoint apply_lora(Checkpoint model, const Node& arguments, StepContext& context) {
  const double strength = arguments.at("scale").number();
  const Architecture architecture(model);
  const Checkpoint source =
      context.load(arguments.at("from"), {.kind = LoadRequest::Kind::Adapter});
  LoraAdapter adapter(source, architecture);
  if (const Node* rename = arguments.find("rename"))
    rename_adapter_modules(adapter, *rename, context);

  const Tensors before = model.tensors;
  const Ties ties(before, architecture, adapted_head(adapter, architecture));
  const SiteIndex index(before, ties.unstored(before), architecture);
  const std::vector<LoraTarget> targets = find_targets(adapter, index);
  SavedTensors saved = saved_tensors(adapter, index);
  untie_if_changed(model, architecture, ties, adapter, targets, saved, arguments, context);

  bool trained_tokens =
      replace_saved_tensors(model.tensors, architecture, saved, adapter.options, context);
  trained_tokens |= replace_token_rows(model.tensors, adapter, index, ties);
  follow_vocabulary(before, model, architecture, arguments, context);
  follow_tokenizer(model, source, trained_tokens, arguments, context);

  TargetMerger merger(model.tensors, architecture, adapter, targets);
  for (const LoraTarget& target : targets)
    merger.merge(target, to_f32(adapter.options.scale_of(target.setting) * strength, arguments));
  context.note(fmt::format("merged {} into {}", adapter.options.dora ? "DoRA" : "LoRA",
                           count_of(targets.size(), "weight")));
  return model;
}

}  // namespace

Step lora_step() {
  return {"lora",
          "Merges a PEFT or mlx-lm adapter",
          "{from: ./adapter, scale: 0.5}",
          Step::Form::KeysOrShort,
          {{"from", Takes::Source, kRequired, "the adapter"},
           {"scale", Takes::Number, "1", "a factor for lora_alpha"},
           {"rename", Takes::Renames, kOptional, "maps the adapter's module paths to the model's"}},
          apply_lora};
}

}  // namespace graftfs
