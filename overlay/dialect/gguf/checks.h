#pragma once

#include "overlay/model/checkpoint.h"

namespace graftfs {

// Where a GGUF model's keys and tensors are at odds, so that llama.cpp would not run it.
std::vector<std::string> gguf_mismatches(const Checkpoint& model);

}  // namespace graftfs
