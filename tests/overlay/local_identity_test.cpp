#include "overlay/source/local/file_system.h"

#include <gtest/gtest.h>
#include <linux/magic.h>

namespace graftfs {
namespace {

constexpr unsigned kMountIdIsUnique = 0x4000;

IdentityScope scope_on(uint32_t type, uint32_t change_nanoseconds, unsigned known) {
  struct statx status {};
  status.stx_mask = known;
  status.stx_ctime.tv_nsec = change_nanoseconds;
  return identity_scope(FileSystem::of_type(type), status);
}

TEST(IdentityScope, HostsThatShareAFileAgreeOnIt) {
  for (const unsigned known : {0U, kMountIdIsUnique}) {
    EXPECT_EQ(scope_on(NFS_SUPER_MAGIC, 123, known), IdentityScope::Anywhere);
    EXPECT_EQ(scope_on(CEPH_SUPER_MAGIC, 0, known), IdentityScope::Anywhere);
    // The server may be exporting an image, and a hash is the same on every host.
    EXPECT_EQ(scope_on(NFS_SUPER_MAGIC, 0, known), IdentityScope::Nowhere);
  }
}

TEST(IdentityScope, MadeUpInodesHoldForOneMountOrNotAtAll) {
  constexpr uint32_t kUnknown = 0x12345678;
  for (const uint32_t type :
       std::initializer_list<uint32_t>{SQUASHFS_MAGIC, EROFS_SUPER_MAGIC_V1, FUSE_SUPER_MAGIC,
                                       OVERLAYFS_SUPER_MAGIC, kUnknown}) {
    EXPECT_EQ(scope_on(type, 123, kMountIdIsUnique), IdentityScope::ThisMount) << type;
    EXPECT_EQ(scope_on(type, 123, 0), IdentityScope::Nowhere) << type;
  }
}

TEST(IdentityScope, ADiskIsTrustedUnlessAToolWroteItsTimes) {
  EXPECT_EQ(scope_on(EXT4_SUPER_MAGIC, 123, 0), IdentityScope::Anywhere);
  EXPECT_EQ(scope_on(OVERLAYFS_SUPER_MAGIC, 123, STATX_BTIME), IdentityScope::Anywhere);
  EXPECT_EQ(scope_on(EXT4_SUPER_MAGIC, 0, kMountIdIsUnique), IdentityScope::ThisMount);
  EXPECT_EQ(scope_on(TMPFS_MAGIC, 123, kMountIdIsUnique), IdentityScope::ThisInstance);
}

}  // namespace
}  // namespace graftfs
