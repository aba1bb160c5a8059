#include "overlay/dialect/imatrix.h"

namespace graftfs {

std::optional<Imatrix> Imatrix::of_step(const Checkpoint&, const SchemeEntry&,
                                        const Node& arguments, StepContext&) {
  if (arguments.find("imatrix") != nullptr) fail("imatrix is not written yet");
  return std::nullopt;
}

Tensors Imatrix::importances(const Checkpoint&, const Names&, Diagnostics&) const { return {}; }

void Imatrix::record(GgufKeys&) const {}

}  // namespace graftfs
