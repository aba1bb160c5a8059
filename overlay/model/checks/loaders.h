#pragma once

// What some loaders are known to get wrong in a view that others may read rightly.

#include <string>
#include <vector>

#include "overlay/model/layout/model_layout.h"

namespace graftfs {

// One message for each kind, which names the loader. With `for`, only that loader's.
std::vector<std::string> find_misreads(const Checkpoint& model, const Architecture& architecture);

}  // namespace graftfs
