#include "overlay/dialect/gguf/projector.h"

namespace graftfs {

Checkpoint converted_to_projector(Checkpoint, const SchemeEntry& scheme, Diagnostics&) {
  fail("{} is not written yet", scheme.name);
}

void check_projector(const Checkpoint&, Diagnostics&) {}

}  // namespace graftfs
