#include "overlay/recipe/selection.h"

namespace graftfs {
namespace {

Checkpoint apply_strip(Checkpoint model, const Node& arguments, StepContext& context) {
  for (const std::string& name : select_tensors(model.tensors, arguments.at("tensors"), context))
    model.tensors.erase(name);
  return model;
}

}  // namespace

Step strip_step() {
  return {"strip",
          "Removes the tensors that match",
          R"(["model.visual.*", "mtp.*"])",
          Step::Form::KeysOrShort,
          {{"tensors", Takes::Patterns, kRequired, "the tensors to remove"}},
          apply_strip,
          Step::Gguf::Works};
}

}  // namespace graftfs
