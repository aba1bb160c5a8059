#pragma once

// Mounts as the kernel lists them. Nothing here touches a mount, whose daemon may be dead.

#include <optional>
#include <set>

#include "base/file.h"

namespace graftfs {

inline constexpr std::string_view kMountType = "fuse.graftfs";

struct MountEntry {
  dev_t device;
  std::string type;
  std::string options = {};  // Those of the file system.
};

// The topmost mount on `folder`, which is canonical.
std::optional<MountEntry> find_mount(const Path& folder);

// Any mount point that lies below `folder`, as the kernel writes it.
std::optional<std::string> find_mount_below(const Path& folder);

// The mount points of the graftfs mounts that this user has made, sorted.
std::set<Path> own_mounts();

// The canonical path of a folder that may be a mount point.
Path resolve_mount_point(const Path& folder);

}  // namespace graftfs
