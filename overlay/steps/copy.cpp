#include "overlay/model/layout/ties.h"
#include "overlay/recipe/selection.h"

namespace graftfs {
namespace {

Checkpoint apply_copy(Checkpoint model, const Node& arguments, StepContext& context) {
  const Architecture architecture(model);
  for (const auto& [from, to] : map_names(model.tensors, arguments, context)) {
    add_tensor(model.tensors, to, model.tensors.at(from));
    if (architecture.is(from, Mark::InputEmbedding) && architecture.is_output_head(to)) {
      untie(model, Ties(model.tensors, architecture), architecture);
      context.note("cleared tie_word_embeddings");
    }
  }
  return model;
}

}  // namespace

Step copy_step() {
  return {"copy",
          "Gives tensors a second name",
          "{model.embed_tokens.weight: lm_head.weight}",
          Step::Form::Renames,
          {},
          apply_copy,
          Step::Gguf::Works};
}

}  // namespace graftfs
