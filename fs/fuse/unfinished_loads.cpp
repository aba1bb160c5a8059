#include "fs/fuse/unfinished_loads.h"

#include <algorithm>
#include <csignal>

namespace graftfs {

bool UnfinishedLoads::admit(const Inode& inode, pid_t process) {
  const View& view = inode.view->view();
  const ViewFile& file = inode.file->reader->file();
  // The processes of other PID namespaces cannot be told apart.
  if (process == 0 || file.tensors.empty() || inode.number >= inode.view->plan_number())
    return true;
  const std::lock_guard lock(mutex_);
  if (loads_.size() >= next_sweep_) {
    std::erase_if(loads_, [](const auto& load) {
      return ::kill(load.first.first, 0) != 0 && errno == ESRCH;
    });
    next_sweep_ = 2 * loads_.size() + 16;
  }
  Load& load = loads_[{process, view.folder}];
  if (load.generation != inode.view->generation()) {
    const auto is_as_opened = [&](const auto& shard) {
      const auto now = std::ranges::lower_bound(view.files, shard.first, {}, &ViewFile::path);
      return now != view.files.end() && (*now)->digest == shard.second;
    };
    if (load.opened.size() >= load.shards) load.opened.clear();
    if (file.path != load.first && !std::ranges::all_of(load.opened, is_as_opened)) return false;
    load.generation = inode.view->generation();
    load.shards = std::ranges::count_if(
        view.files, [](const ViewFilePtr& each) { return !each->tensors.empty(); });
  }
  if (file.path == load.first) load.opened.clear();
  if (load.opened.empty()) load.first = file.path;
  load.opened[file.path] = file.digest;
  return true;
}

void UnfinishedLoads::forget(const Inode& inode, pid_t process) {
  const std::lock_guard lock(mutex_);
  loads_.erase({process, inode.view->view().folder});
}

}  // namespace graftfs
