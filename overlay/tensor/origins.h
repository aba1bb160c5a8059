#pragma once

#include <string>

#include "overlay/tensor/data.h"

namespace graftfs {

// An origin that many tensors share: the last operation and the sources without their files, as
// "base" or "lora(base, adapter)".
std::string brief_origin(const Data& data);

}  // namespace graftfs
