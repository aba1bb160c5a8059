#pragma once

#include <functional>

#include "fs/cache/cache.h"
#include "fs/tree/mount_options.h"
#include "overlay/plan/plan.h"

namespace graftfs {

struct DaemonOptions {
  Path folder;  // Canonical.
  MountOptions mount;
  std::shared_ptr<Cache> cache;
  unsigned threads = 1;
  bool symlinks = false;
  bool watch = false;
  // Plans all views if given null, or else those whose sources have changed. It throws to refuse.
  std::function<Plan(const Replan*)> make_plan;
  // Called, from any thread, if someone else unmounts.
  std::function<void()> on_unmount = [] {};
};

// Serves a plan on a folder for as long as it lives.
class Daemon {
 public:
  Daemon(Plan plan, DaemonOptions options);
  // Files that are still open fail from here on, unless they are passed through. A reload is
  // abandoned, and the process is expected to end soon.
  ~Daemon();

  void request_reload();

 private:
  struct State;

  void stop();

  std::unique_ptr<State> state_;
};

// Clears a dead mount from the folder, and throws unless it is then fit to mount on.
void prepare_mount_point(const Path& folder);

}  // namespace graftfs
