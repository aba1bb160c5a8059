#pragma once

#include <string>
#include <vector>

#include "fs/cache/cache.h"
#include "overlay/plan/plan.h"
#include "overlay/report/verdict.h"

namespace graftfs {

// Reads every byte of every file, computing afresh, and goes on after a fault.
Verdict verify_plan(const Plan& plan, Cache& cache, unsigned threads, bool with_hashes);

}  // namespace graftfs
