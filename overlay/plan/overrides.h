#pragma once

#include <memory>

#include "overlay/model/layout/family.h"
#include "overlay/recipe/node.h"

namespace graftfs {

// A view's `architecture`, as facts that overrule the table's.
std::shared_ptr<const Family> compile_overrides(const Node& architecture);

}  // namespace graftfs
