#include "overlay/dialect/repack.h"

#include "base/error.h"
#include "overlay/dialect/transformers.h"

namespace graftfs {

Checkpoint TransformersDialect::repack(Checkpoint, const Node&, StepContext&) const {
  fail("not written yet");
}

void point_to_repack(const Checkpoint&, const SchemeEntry&, Diagnostics&) {}

}  // namespace graftfs
