// Takes the place of cli/mount/, fs/handover/, fs/fuse/ and fs/keeper/ in a build with
// -DGRAFTFS_MOUNT=OFF.

#include "cli/commands.h"
#include "fs/fuse/adviser.h"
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
int run_restart(const Arguments& /*arguments*/) { refuse_without_fuse(); }
int give_advice() { refuse_without_fuse(); }

// `run` calls these three, and then goes on without a mount.
File open_fuse_device(const Path& folder) {
  throw CannotMount(folder, "this graftfs was built without FUSE",
                    "build it with -DGRAFTFS_MOUNT=ON");
}
void detach_own_mount(const Path& /*folder*/) {}
Path find_preload_library() { return {}; }

// Never reached, since there is no device.
// NOLINTBEGIN(performance-unnecessary-value-param): as they are declared.
KeeperOptions keeper_options(const Arguments& /*arguments*/, const Path& /*folder*/,
                             std::optional<std::vector<int>> /*inherited*/) {
  refuse_without_fuse();
}
class Keeper::State {};
Keeper::Keeper(KeeperOptions /*options*/) { refuse_without_fuse(); }
// NOLINTEND(performance-unnecessary-value-param)
Keeper::~Keeper() = default;
void Keeper::mount() { refuse_without_fuse(); }
void Keeper::end() { refuse_without_fuse(); }
bool Keeper::has_given_up() const { refuse_without_fuse(); }
bool Keeper::has_changed_under_reader() const { refuse_without_fuse(); }

std::optional<int> serve_as_successor(const std::vector<std::string>& /*words*/) {
  return std::nullopt;
}

}  // namespace graftfs
