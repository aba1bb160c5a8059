#pragma once

#include <functional>
#include <memory>

#include "base/file.h"
#include "fs/tree/mount_options.h"

namespace graftfs {

struct KeeperOptions {
  Path folder;  // Canonical.
  MountOptions mount;
  // The first server, which runs in a fork of this process and gives its exit status.
  std::function<int(File socket, int shared_id)> serve;
  // Called from another thread: if someone else unmounts, and if no server can be had.
  std::function<void()> on_unmount = [] {}, on_giving_up = [] {};
  // Called once, from another thread, if a file has changed under a reader that had it directly.
  std::function<void()> on_wrong_reader = [] {};
};

// Owns a mount, and keeps a server running for it. It holds /dev/fuse and whatever files the server
// hands it, and reads none of them.
class Keeper {
 public:
  // Returns once the first server has planned, and throws its error if it cannot. Call it before
  // any thread is started.
  explicit Keeper(KeeperOptions options);
  // Files that are still open fail from here on, unless they are passed through.
  ~Keeper();

  // Returns once the mount answers.
  void mount();
  void request_reload();
  // Ends the mount, as the destructor does.
  void end();
  // Whether it has ended the mount for want of a server.
  bool has_given_up() const;
  // Whether a file has changed under a reader. It is final only after end().
  bool has_changed_under_reader() const;

 private:
  class State;

  std::unique_ptr<State> state_;
};

}  // namespace graftfs
