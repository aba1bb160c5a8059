#include "overlay/recipe/selection.h"

namespace graftfs {
namespace {

Checkpoint apply_rename(Checkpoint model, const Node& arguments, StepContext& context) {
  rename_tensors(model.tensors, map_names(model.tensors, arguments, context));
  return model;
}

}  // namespace

Step rename_step() {
  return {"rename",
          "Renames tensors by the first pattern that matches",
          R"({"_orig_mod.*": "*"})",
          Step::Form::Renames,
          {},
          apply_rename,
          Step::Gguf::Works};
}

}  // namespace graftfs
