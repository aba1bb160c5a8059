// Takes the place of cli/mount/ and fs/fuse/ in a build with -DGRAFTFS_MOUNT=OFF.

#include "cli/commands.h"
#include "fs/fuse/adviser.h"

namespace graftfs {
namespace {

[[noreturn]] void refuse_without_fuse() {
  fail(
      "this graftfs was built without FUSE (-DGRAFTFS_MOUNT=OFF); `graftfs export` writes the "
      "files that a mount would show");
}

}  // namespace

int run_mount(const Arguments& /*arguments*/) { refuse_without_fuse(); }
int run_unmount(const Arguments& /*arguments*/) { refuse_without_fuse(); }
int run_run(const Arguments& /*arguments*/) { refuse_without_fuse(); }
int run_status(const Arguments& /*arguments*/) { refuse_without_fuse(); }
int run_reload(const Arguments& /*arguments*/) { refuse_without_fuse(); }
int give_advice() { refuse_without_fuse(); }

}  // namespace graftfs
