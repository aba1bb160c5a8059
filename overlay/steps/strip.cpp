#include "overlay/steps/selection.h"

namespace graftfs {

Checkpoint strip_step(Checkpoint model, const Node& arguments, StepContext& context) {
  for (const std::string& name :
       select_tensors(model.tensors, tensors_argument(arguments), context))
    model.tensors.erase(name);
  return model;
}

}  // namespace graftfs
