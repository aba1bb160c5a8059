#pragma once

#include <optional>
#include <string>

#include "overlay/model/layout/model_layout.h"

namespace graftfs {

// A router that scores more or fewer experts than its layer has.
std::optional<std::string> router_mismatch(const Tensors& tensors,
                                           const Architecture& architecture);

}  // namespace graftfs
