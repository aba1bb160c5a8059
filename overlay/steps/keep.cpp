#include "overlay/steps/selection.h"

namespace graftfs {

Checkpoint keep_step(Checkpoint model, const Node& arguments, StepContext& context) {
  Tensors kept;
  for (const std::string& name :
       select_tensors(model.tensors, tensors_argument(arguments), context))
    kept.insert(kept.end(), model.tensors.extract(name));
  model.tensors = std::move(kept);
  return model;
}

}  // namespace graftfs
