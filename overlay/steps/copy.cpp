#include "overlay/steps/selection.h"

namespace graftfs {
namespace {

Checkpoint apply_copy(Checkpoint model, const Node& arguments, StepContext& context) {
  for (const auto& [from, to] : map_names(model.tensors, arguments, context)) {
    add_tensor(model.tensors, to, model.tensors.at(from));
    if (is_input_embedding(from) && is_output_head(to)) {
      untie_embeddings(model);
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
          apply_copy};
}

}  // namespace graftfs
