#pragma once

// Mounting and unmounting. libfuse is not asked to, since a copy of it from outside the system
// would run its own fusermount3, which is not setuid.

#include "base/file.h"
#include "fs/tree/mount_options.h"

namespace graftfs {

// This machine, or this user, cannot have the mount.
class CannotMount : public Error {
 public:
  CannotMount(const Path& folder, std::string why, std::string what_to_do)
      : Error(fmt::format("{}: cannot mount: {}; {}. Without FUSE, `graftfs run` and `graftfs "
                          "export` give the same files",
                          folder.native(), why, what_to_do)),
        cause(std::move(why)),
        advice(std::move(what_to_do)) {}

  std::string cause, advice;
};

// Unmounts when it ends, unless something else is mounted on the folder by then.
class KernelMount {
 public:
  KernelMount(Path folder, const MountOptions& options);
  KernelMount(const KernelMount&) = delete;
  KernelMount& operator=(const KernelMount&) = delete;
  ~KernelMount();

  // The open /dev/fuse. Readers get errors once it and every copy of it are closed.
  const File& channel() const { return channel_; }
  dev_t device() const { return device_; }
  // Has the unmounting abort the connection too, where that is permitted, in case a process that
  // cannot end still has the channel.
  void fail_readers() { aborts_ = true; }

 private:
  bool mount_directly(const MountOptions& options);
  void mount_through_helper(const MountOptions& options);

  Path folder_;
  File channel_;
  File helper_socket_;  // With auto_unmount, the helper unmounts when this closes.
  dev_t device_ = 0;
  bool aborts_ = false;
};

// Throws CannotMount if the device cannot be opened.
File open_fuse_device(const Path& folder);
// Only root may set it. Call it after INIT, whose reply would lower the value again.
bool set_readahead(dev_t device, uint64_t bytes);

enum class Unmounting : uint8_t {
  IfIdle,
  Detach,  // Open files keep the file system alive.
  Abort    // Where that is permitted, open files fail from now on.
};

// Returns false if the mount is busy.
bool unmount(const Path& folder, Unmounting how);
// Does nothing unless a graftfs is mounted there.
void detach_own_mount(const Path& folder);

}  // namespace graftfs
