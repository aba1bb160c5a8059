// The steps that change only which names a model has.

#include "overlay/model/layout/ties.h"
#include "overlay/recipe/selection.h"
#include "overlay/steps/step.h"

namespace graftfs {
namespace {

Checkpoint apply_strip(Checkpoint model, const Node& arguments, StepContext& context) {
  for (const std::string& name : select_tensors(model.tensors, arguments.at("tensors"), context))
    model.tensors.erase(name);
  return model;
}

Checkpoint apply_keep(Checkpoint model, const Node& arguments, StepContext& context) {
  Tensors kept;
  for (const std::string& name : select_tensors(model.tensors, arguments.at("tensors"), context))
    kept.insert(kept.end(), model.tensors.extract(name));
  model.tensors = std::move(kept);
  return model;
}

Checkpoint apply_rename(Checkpoint model, const Node& arguments, StepContext& context) {
  rename_tensors(model.tensors, map_names(model.tensors, arguments, context));
  return model;
}

Checkpoint apply_copy(Checkpoint model, const Node& arguments, StepContext& context) {
  const ModelLayout layout(model);
  for (const auto& [from, to] : map_names(model.tensors, arguments, context)) {
    add_tensor(model.tensors, to, model.tensors.at(from));
    if (layout.is(from, Mark::InputEmbedding) && layout.is_output_head(to)) {
      untie(model, Ties(model.tensors, layout), layout, context);
      context.report(code::kStepNote, "untied the output head from the embedding");
    }
  }
  return model;
}

}  // namespace

Step strip_step() {
  return {"strip",
          "Removes the tensors that match",
          R"(["model.visual.*", "mtp.*"])",
          Step::Form::KeysOrShort,
          {{"tensors", Takes::Patterns, kRequired, "the tensors to remove"}},
          apply_strip};
}

Step keep_step() {
  return {"keep",
          "Removes the tensors that do not match",
          R"("mtp.*")",
          Step::Form::KeysOrShort,
          {{"tensors", Takes::Patterns, kRequired, "the tensors to keep"}},
          apply_keep};
}

Step rename_step() {
  return {"rename",
          "Renames tensors by the first pattern that matches",
          R"({"_orig_mod.*": "*"})",
          Step::Form::Renames,
          {},
          apply_rename};
}

Step copy_step() {
  return {"copy",
          "Gives tensors a second name",
          "{model.embed_tokens.weight: lm_head.weight}",
          Step::Form::Renames,
          {},
          apply_copy};
}

}  // namespace graftfs
