#include "overlay/steps/selection.h"

namespace graftfs {

Checkpoint rename_step(Checkpoint model, const Node& arguments, StepContext& context) {
  rename_tensors(model.tensors, map_names(model.tensors, arguments, context));
  return model;
}

}  // namespace graftfs
