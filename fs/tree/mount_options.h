#pragma once

#include <sys/types.h>
#include <unistd.h>

#include <chrono>
#include <optional>
#include <string>
#include <vector>

namespace graftfs {

// What `-o` sets.
struct MountOptions {
  std::string fsname = "graftfs";
  bool allow_other = false, allow_root = false, default_permissions = false;
  bool auto_unmount = false, noexec = false, nosymfollow = false;
  std::vector<std::string> selinux_labels;  // Whole options, such as context=LABEL.
  bool passthrough = true;
  uid_t uid = ::geteuid();
  gid_t gid = ::getegid();
  std::optional<mode_t> umask;
  // How long a view must go unused before a reload replaces it.
  std::chrono::milliseconds settle = std::chrono::seconds(3);
  // How long readers may wait for a new server before the mount is ended.
  std::chrono::seconds recovery = std::chrono::seconds(30);

  bool admits_others() const { return allow_other || allow_root; }
};

// Each option is NAME or NAME=VALUE. Throws for an unknown one.
MountOptions parse_mount_options(const std::vector<std::string>& options);

}  // namespace graftfs
