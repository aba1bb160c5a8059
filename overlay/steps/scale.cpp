#include <utility>

#include "codec/arithmetic.h"
#include "overlay/steps/elementwise.h"

namespace graftfs {

Checkpoint scale_step(Checkpoint model, const Node& arguments, StepContext& context) {
  return apply_constant("scale", multiply_constant, std::move(model), arguments, context);
}

}  // namespace graftfs
