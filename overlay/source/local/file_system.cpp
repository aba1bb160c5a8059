#include "overlay/source/local/file_system.h"

#include <linux/magic.h>
#include <sys/vfs.h>

#include <map>

namespace graftfs {

FileSystem FileSystem::of_type(uint32_t type) {
  constexpr FileSystem kDisk{Inodes::OnDisk, true}, kServer{Inodes::OnServer},
      kCluster{Inodes::InCluster};
  static const std::map<uint32_t, FileSystem> known{
      {EXT4_SUPER_MAGIC, kDisk},
      {XFS_SUPER_MAGIC, kDisk},
      {BTRFS_SUPER_MAGIC, kDisk},
      {F2FS_SUPER_MAGIC, kDisk},
      {0x2fc12fc1, kDisk},  // ZFS
      {0xca451a4e, kDisk},  // bcachefs
      {0x3153464a, kDisk},  // JFS
      {TMPFS_MAGIC, {Inodes::InOneInstance, true}},
      {OVERLAYFS_SUPER_MAGIC, {Inodes::InLayer, true, true}},
      {ECRYPTFS_SUPER_MAGIC, {Inodes::OnDisk, true, true}},
      {FUSE_SUPER_MAGIC, {Inodes::InOneMount, false, true}},
      {NFS_SUPER_MAGIC, kServer},
      {CIFS_SUPER_MAGIC, kServer},
      {SMB2_SUPER_MAGIC, kServer},
      {CEPH_SUPER_MAGIC, kCluster},
      {OCFS2_SUPER_MAGIC, kCluster},
      {0x01161970, kCluster},  // GFS2
      {0x0bd00bd0, kCluster},  // Lustre
      {0x47504653, kCluster},  // GPFS
      {0x19830326, kCluster},  // BeeGFS
      {0x18031977, kCluster},  // WEKA
      {0xaad7aaea, kCluster},  // PanFS
  };
  const auto found = known.find(type);
  return found == known.end() ? FileSystem() : found->second;
}

FileSystem FileSystem::of(const File& file) {
  struct statfs facts {};
  ::fstatfs(file.fd(), &facts);
  return of_type(facts.f_type);
}

FileSystem FileSystem::at(const Path& path) {
  struct statfs facts {};
  if (::statfs(path.c_str(), &facts) != 0 && path.has_relative_path())
    return at(path.parent_path());
  return of_type(facts.f_type);
}

}  // namespace graftfs
