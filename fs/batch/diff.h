#pragma once

#include <optional>
#include <string>
#include <vector>

#include "fs/engine/engine.h"
#include "overlay/report/differences.h"

namespace graftfs {

// Two single views are compared whatever their names. Otherwise views are paired by name. The
// plans must have kept their tensors.
std::vector<ViewDiff> diff_plans(const Plan& before, const Plan& after, Engine& engine,
                                 bool with_values);

}  // namespace graftfs
