#include "overlay/source/local/file_system.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/statvfs.h>
#include <sys/vfs.h>

#include <map>
#include <thread>

#include "base/buffer.h"
#include "codec/safetensors.h"

namespace graftfs {
namespace {

// STATX_MNT_ID_UNIQUE, from <linux/stat.h> of Linux 6.8.
constexpr unsigned kUniqueMountId = 0x4000;

struct statvfs file_system_facts(const File& file) {
  struct statvfs facts {};
  if (::fstatvfs(file.fd(), &facts) != 0) fail_errno(file.path(), "look at the file system of");
  return facts;
}

// Released caches are keyed by this. The device is left out, since hosts that share a file system
// number it differently.
Digest digest_of_status(const File& file, const struct stat& status) {
  const auto size = static_cast<uint64_t>(status.st_size);
  uint64_t header = 0;
  if (size >= sizeof header) file.read(0, std::as_writable_bytes(std::span(&header, 1)));
  Buffer start(std::min(size, header <= kMaxHeaderBytes ? sizeof header + header : 4 * kKiB));
  file.read(0, start.bytes());
  return Hasher()
      .add("local")
      .add(status.st_ino)
      .add(size)
      .add(nanoseconds(status.st_ctim))
      .add(nanoseconds(status.st_mtim))
      .update(start.bytes())
      .finish();
}

// Mount ids start again at each boot, and on each host.
const std::string& boot_id() {
  static const std::string id = read_file("/proc/sys/kernel/random/boot_id", kKiB);
  return id;
}

}  // namespace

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

IdentityScope identity_scope(const FileSystem& system, const struct statx& status) {
  using Inodes = FileSystem::Inodes;
  const bool is_clock_time = status.stx_ctime.tv_nsec != 0;
  const IdentityScope otherwise =
      (status.stx_mask & kUniqueMountId) != 0 ? IdentityScope::ThisMount : IdentityScope::Nowhere;
  switch (system.inodes) {
    case Inodes::InCluster:
      return IdentityScope::Anywhere;
    case Inodes::OnServer:
      return is_clock_time ? IdentityScope::Anywhere : IdentityScope::Nowhere;
    case Inodes::OnDisk:
      return is_clock_time ? IdentityScope::Anywhere : otherwise;
    case Inodes::InLayer:
      return is_clock_time && (status.stx_mask & STATX_BTIME) != 0 ? IdentityScope::Anywhere
                                                                   : otherwise;
    case Inodes::InOneInstance:
      return IdentityScope::ThisInstance;
    case Inodes::InOneMount:
      break;
  }
  return otherwise;
}

LocalIdentity local_identity(const File& file, const struct stat& status,
                             const FileSystem& system) {
  struct statx more {};
  ::statx(file.fd(), "", AT_EMPTY_PATH, STATX_BTIME | kUniqueMountId, &more);
  more.stx_ctime.tv_nsec = status.st_ctim.tv_nsec;
  const IdentityScope scope = identity_scope(system, more);
  const Digest digest = digest_of_status(file, status);
  if (scope == IdentityScope::Anywhere) return {digest, scope, true};
  if (scope != IdentityScope::ThisInstance && (more.stx_mask & kUniqueMountId) == 0)
    return {random_digest(), scope, false};
  // One mount may show several devices, as overlayfs and btrfs do.
  const uint64_t place =
      scope == IdentityScope::ThisInstance ? file_system_facts(file).f_fsid : more.stx_mnt_id;
  return {Hasher().add("mounted").add(boot_id()).add(status.st_dev).add(place).add(digest).finish(),
          scope, true};
}

void wait_for_next_tick(const File& file, const struct stat& status) {
  using std::chrono_literals::operator""ms;
  // Longer than a tick of the kernel's clock, and of FAT's.
  const std::chrono::nanoseconds tick = status.st_ctim.tv_nsec != 0 ? 10ms : 2010ms;
  const auto age = std::chrono::system_clock::now().time_since_epoch() -
                   std::chrono::nanoseconds(nanoseconds(status.st_ctim));
  if (age >= 0ms && age < tick && (file_system_facts(file).f_flag & ST_RDONLY) == 0)
    std::this_thread::sleep_for(tick - age);
}

}  // namespace graftfs
