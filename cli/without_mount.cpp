// Takes the place of cli/mount/ and fs/fuse/ in a build with -DGRAFTFS_MOUNT=OFF.

#include "cli/commands.h"
#include "fs/fuse/adviser.h"
#include "fs/fuse/daemon.h"
#include "fs/fuse/kernel_mount.h"
#include "fs/fuse/shared_pages.h"

namespace graftfs {
namespace {

[[noreturn]] void refuse_without_fuse() {
  fail(
      "this graftfs was built without FUSE (-DGRAFTFS_MOUNT=OFF); `graftfs run` and `graftfs "
      "export` give the files that a mount would show");
}

}  // namespace

int run_mount(const Arguments& /*arguments*/) { refuse_without_fuse(); }
int run_unmount(const Arguments& /*arguments*/) { refuse_without_fuse(); }
int run_status(const Arguments& /*arguments*/) { refuse_without_fuse(); }
int run_reload(const Arguments& /*arguments*/) { refuse_without_fuse(); }
int give_advice() { refuse_without_fuse(); }

// What `run` needs to go on without a mount.
struct Daemon::State {};
// NOLINTNEXTLINE(performance-unnecessary-value-param): as it is declared.
Daemon::Daemon(Plan /*plan*/, DaemonOptions options) {
  throw CannotMount(options.folder, "this graftfs was built without FUSE",
                    "build it with -DGRAFTFS_MOUNT=ON");
}
Daemon::~Daemon() = default;
void detach_own_mount(const Path& /*folder*/) {}
Path find_preload_library() { return {}; }

}  // namespace graftfs
