#ifdef GRAFTFS_OWN_HIGHWAY_RUNTIME

#include "codec/cpu_targets.h"

#include <gtest/gtest.h>

namespace graftfs {

TEST(CpuTargets, AreThoseThatHighwayFinds) {
  EXPECT_EQ(cpu_targets() & HWY_TARGETS, hwy::SupportedTargets() & HWY_TARGETS);
}

}  // namespace graftfs

#endif
