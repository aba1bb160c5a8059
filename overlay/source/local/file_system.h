#pragma once

#include <cstdint>

#include "base/digest.h"
#include "base/file.h"

namespace graftfs {

// What graftfs may assume of a kind of file system.
struct FileSystem {
  // Where a file's inode number and change time tell it from every other file.
  enum class Inodes : uint8_t {
    // They may be made up, as in an image or by a FUSE daemon.
    InOneMount,
    // Each instance numbers its files from the start, and ends with the host's memory.
    InOneInstance,
    // Anywhere, unless the time is a whole second, as the tools that build images write it.
    OnDisk,
    // As OnDisk, if the layer beneath keeps birth times, which image formats do not.
    InLayer,
    // As OnDisk, and hosts that share the file must agree on its identity in any case.
    OnServer,
    // Anywhere: it cannot be an image, and may well count in whole seconds.
    InCluster
  };

  Inodes inodes = Inodes::InOneMount;
  // Whether every write passes through this kernel, so that inotify and leases see it.
  bool is_local = false;
  // Whether it may lie on another file system, which the kernel allows only two deep.
  bool is_stacked = false;

  // `type` is statfs's.
  static FileSystem of_type(uint32_t type);
  static FileSystem of(const File& file);
  // The file system of `path`, or of its nearest ancestor that exists.
  static FileSystem at(const Path& path);
};

// What a local file's status can be trusted for.
enum class IdentityScope : uint8_t {
  Anywhere,      // On any host and at any time.
  ThisInstance,  // In one instance of the file system, however often it is mounted.
  ThisMount,
  Nowhere  // Only the content can tell.
};

// `status` has a mount id only if the kernel never reuses those, as it does not from Linux 6.8.
IdentityScope identity_scope(const FileSystem& system, const struct statx& status);

struct LocalIdentity {
  Digest digest;  // No other content has had it, or will.
  IdentityScope scope;
  // Whether the digest will come again, so that the content's hash is worth remembering under it.
  bool recurs;
};

LocalIdentity local_identity(const File& file, const struct stat& status, const FileSystem& system);

// Waits, if the file has only just changed, until a further write would give it another time.
void wait_for_next_tick(const File& file, const struct stat& status);

}  // namespace graftfs
