// The steps that change only which names a model has.

#include "overlay/dialect/dialect.h"
#include "overlay/model/layout/ties.h"
#include "overlay/steps/moves.h"
#include "overlay/steps/step.h"

namespace graftfs {
namespace {

Tensors selected_with_scales(const Checkpoint& model, const Node& arguments, StepContext& context) {
  return with_scales(model, select_tensors(model.tensors, arguments.at("tensors"), context));
}

std::vector<Renaming> begin_moves(Checkpoint& model, const Node& mapping, StepContext& context) {
  auto moves = with_scales(model, model.tensors, map_names(model.tensors, mapping, context));
  model.dialect->before_moves(model, model, moves, context);
  return moves;
}

Checkpoint apply_strip(Checkpoint model, const Node& arguments, StepContext& context) {
  for (const auto& entry : selected_with_scales(model, arguments, context))
    model.tensors.erase(entry.first);
  return model;
}

Checkpoint apply_keep(Checkpoint model, const Node& arguments, StepContext& context) {
  model.tensors = selected_with_scales(model, arguments, context);
  return model;
}

Checkpoint apply_rename(Checkpoint model, const Node& arguments, StepContext& context) {
  rename_tensors(model.tensors, begin_moves(model, arguments, context));
  return model;
}

Checkpoint apply_copy(Checkpoint model, const Node& arguments, StepContext& context) {
  const ModelLayout layout(model);
  for (const auto& [from, to] : begin_moves(model, arguments, context)) {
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
