#pragma once

#include <gtest/gtest.h>
#include <hwy/targets.h>

namespace graftfs {

// Runs `check` with the kernels of each SIMD target that this CPU has.
template <typename Check>
void on_every_target(const Check& check) {
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    check();
  }
  hwy::SetSupportedTargetsForTest(0);
}

}  // namespace graftfs
