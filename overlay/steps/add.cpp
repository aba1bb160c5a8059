#include <utility>

#include "codec/arithmetic.h"
#include "overlay/steps/elementwise.h"

namespace graftfs {

Checkpoint add_step(Checkpoint model, const Node& arguments, StepContext& context) {
  return apply_constant("add", add_constant, std::move(model), arguments, context);
}

}  // namespace graftfs
