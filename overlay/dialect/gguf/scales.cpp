#include "overlay/dialect/gguf/gguf_model.h"

namespace graftfs {

void join_gguf_scales(Tensors&, const std::string&) {}
void split_gguf_scales(Tensors&) {}

}  // namespace graftfs
