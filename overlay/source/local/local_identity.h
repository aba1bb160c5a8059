#pragma once

#include "base/digest.h"
#include "overlay/source/local/file_system.h"

namespace graftfs {

// What a local file's status can be trusted for.
enum class IdentityScope : uint8_t {
  Anywhere,      // On any host and at any time.
  ThisInstance,  // Of the file system, however often it is bound or mounted.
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
