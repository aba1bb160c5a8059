#include "fs/fuse/handles.h"

#include <algorithm>
#include <csignal>

namespace graftfs {
namespace {

constexpr const char* kHandlePrefix = "handle/";

std::string handle_key(uint64_t id) { return kHandlePrefix + std::to_string(id); }

Json handle_record(const Handle& handle) {
  const OpenMode& mode = handle.mode;
  return Json::array({handle.inode.number, handle.inode.kind, handle.inode.content_mark(),
                      handle.process, mode.is_direct, mode.is_passed_through, mode.is_direct_safe,
                      handle.text});
}

}  // namespace

std::set<uint64_t> Handles::recorded_generations() const {
  std::set<uint64_t> generations;
  for (const uint64_t id : ledger_.numbers(kHandlePrefix)) {
    Inode inode{};
    from_list(ledger_.get(handle_key(id)), inode.number, inode.kind);
    if (inode.kind == Inode::Kind::File)
      generations.insert(ServedView::generation_of(inode.number));
  }
  return generations;
}

std::vector<Handles::Ptr> Handles::resume(const std::map<uint64_t, ServedViewPtr>& views,
                                          const Tree& tree) {
  std::vector<Ptr> resumed;
  for (const uint64_t id : ledger_.numbers(kHandlePrefix)) {
    Handle handle{};
    Inode& inode = handle.inode;
    uint64_t mark = 0;
    from_list(ledger_.get(handle_key(id)), inode.number, inode.kind, mark, handle.process,
              handle.mode.is_direct, handle.mode.is_passed_through, handle.mode.is_direct_safe,
              handle.text);
    if (inode.kind == Inode::Kind::File) {
      const ServedViewPtr& view = views.at(ServedView::generation_of(inode.number));
      if (view->has_file(inode.number)) inode = Inode::of_file(view, inode.number);
    } else if (inode.kind == Inode::Kind::Folder && tree.find(inode.number)) {
      handle.entries = tree.list(inode.number);
    }
    if (inode.content_mark() != mark) {
      ledger_.erase(handle_key(id));
      continue;
    }
    const std::lock_guard lock(mutex_);
    resumed.push_back(handles_[id] = std::make_shared<Handle>(std::move(handle)));
  }
  return resumed;
}

void Handles::add(uint64_t id, Handle handle) {
  ledger_.put(handle_key(id), handle_record(handle));
  const std::lock_guard lock(mutex_);
  handles_[id] = std::make_shared<Handle>(std::move(handle));
}

Handles::Ptr Handles::find(uint64_t id) const {
  const std::lock_guard lock(mutex_);
  const auto found = handles_.find(id);
  return found == handles_.end() ? nullptr : found->second;
}

void Handles::remove(uint64_t id) {
  ledger_.erase(handle_key(id));
  const std::lock_guard lock(mutex_);
  handles_.erase(id);
}

std::optional<Inode> Handles::find_inode(uint64_t number) const {
  const std::lock_guard lock(mutex_);
  for (const auto& [id, opened] : handles_)
    if (opened->inode.number == number) return opened->inode;
  return std::nullopt;
}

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
  Load& load = loads_[{process, inode.view->place()}];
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
  loads_.erase({process, inode.view->place()});
}

}  // namespace graftfs
