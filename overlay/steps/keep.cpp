#include "overlay/recipe/selection.h"

namespace graftfs {
namespace {

Checkpoint apply_keep(Checkpoint model, const Node& arguments, StepContext& context) {
  Tensors kept;
  for (const std::string& name : select_tensors(model.tensors, arguments.at("tensors"), context))
    kept.insert(kept.end(), model.tensors.extract(name));
  model.tensors = std::move(kept);
  return model;
}

}  // namespace

Step keep_step() {
  return {"keep",
          "Removes the tensors that do not match",
          R"("mtp.*")",
          Step::Form::KeysOrShort,
          {{"tensors", Takes::Patterns, kRequired, "the tensors to keep"}},
          apply_keep,
          Step::Gguf::Works};
}

}  // namespace graftfs
