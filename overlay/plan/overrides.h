#pragma once

#include <memory>

#include "overlay/model/family.h"
#include "overlay/steps/node.h"

namespace graftfs {

// A view's `architecture`, as facts that overrule the table's.
std::shared_ptr<const Family> compile_overrides(const Node& architecture);

}  // namespace graftfs
