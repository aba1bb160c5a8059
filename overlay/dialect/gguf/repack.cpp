#include "base/error.h"
#include "overlay/dialect/gguf/gguf_model.h"

namespace graftfs {

Checkpoint repack_as_gguf(Checkpoint, const Node&, StepContext&) { fail("not written yet"); }

}  // namespace graftfs
