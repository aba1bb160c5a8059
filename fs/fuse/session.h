#pragma once

#include <future>
#include <thread>

#include "fs/fuse/kernel_mount.h"
#include "fs/fuse/operations.h"

namespace graftfs {

// A mount, and the threads that take its requests. It answers from construction until end(). It
// must outlive every thread that has sent a reply, or libfuse never frees that thread's pipe.
class Session {
 public:
  // `on_unmount` is called, from any thread, if someone else unmounts it.
  Session(const Path& folder, const MountOptions& options, Operations& operations,
          std::function<void()> on_unmount);
  ~Session() { end(); }

  const KernelMount& mount() const { return *mount_; }
  // Fails every request and unmounts. It uses `operations` for the last time.
  void end();

 private:
  struct Receiver {
    std::future<void> ended;
    std::jthread thread;
  };

  // False once the mount is gone.
  bool serve_one(fuse_buf& buffer);
  void serve(const std::stop_token& stop);
  void stop_receivers();

  Operations& operations_;
  std::function<void()> on_unmount_;
  const File placeholder_{"/", O_PATH};  // Always there, and no reply can be written to it.
  std::unique_ptr<KernelMount> mount_;
  std::unique_ptr<fuse_session, void (*)(fuse_session*)> session_;
  std::vector<Receiver> receivers_;
};

}  // namespace graftfs
