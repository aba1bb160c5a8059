#pragma once

#include <optional>
#include <string>
#include <vector>

#include "overlay/report/differences.h"

namespace graftfs {

struct DiffOptions {
  bool values = false;
  unsigned threads = 1;
};

// Two single views are compared whatever their names. Otherwise views are paired by name.
std::vector<ViewDiff> diff_plans(const Plan& before, const Plan& after, const DiffOptions& options);

}  // namespace graftfs
