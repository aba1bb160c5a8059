#include "fs/fuse/passthrough.h"

#include <spdlog/spdlog.h>
#include <sys/ioctl.h>

#include <cstring>

namespace graftfs {
namespace {

// From <linux/fuse.h> of Linux 6.9. libfuse's own calls need a request and log each refusal.
struct BackingMap {
  int32_t fd;
  uint32_t flags = 0;
  uint64_t padding = 0;
};
constexpr unsigned kBackingOpen = _IOW(229, 1, BackingMap);
constexpr unsigned kBackingClose = _IOW(229, 2, uint32_t);

int register_backing(int channel, int fd) {
  const BackingMap map{fd};
  return ::ioctl(channel, kBackingOpen, &map);
}

}  // namespace

void Passthrough::negotiate([[maybe_unused]] fuse_conn_info& connection, bool wanted,
                            [[maybe_unused]] bool over_stacked) {
  why_off_ = "it was turned off with -o nopassthrough";
  if (!wanted) return;
#ifdef FUSE_CAP_PASSTHROUGH
  why_off_ = fuse_set_feature_flag(&connection, FUSE_CAP_PASSTHROUGH)
                 ? ""
                 : "it needs Linux 6.9 with CONFIG_FUSE_PASSTHROUGH";
  // File systems stack only two deep, so the deeper choice leaves no room for overlayfs on top.
  connection.max_backing_stack_depth =
      over_stacked ? FUSE_BACKING_STACKED_OVER : FUSE_BACKING_STACKED_UNDER;
#else
  why_off_ = fmt::format("it needs libfuse 3.17, and graftfs was built with {}.{}",
                         FUSE_MAJOR_VERSION, FUSE_MINOR_VERSION);
#endif
}

void Passthrough::probe(int channel) {
  channel_ = channel;
  // The kernel checks the privilege before it looks at the descriptor.
  if (why_off_.empty() && register_backing(channel_, -1) < 0 && errno != EBADF)
    why_off_ = "it needs root (CAP_SYS_ADMIN); shared pages need none";
}

Passthrough::Wants Passthrough::wants(const ServedFile& file) {
  const std::lock_guard lock(mutex_);
  const auto found = opens_.find(&file);
  return found == opens_.end() ? Wants{why_off_.empty(), nullptr, true}
                               : Wants{false, found->second.shard};
}

bool Passthrough::open(const ServedFile& file, const Backing& backing, fuse_file_info& info) {
  const std::lock_guard lock(mutex_);
  Opens& opens = opens_[&file];
  if (opens.count == 0 && why_off_.empty() && backing.file != nullptr) {
    opens.backing_id = std::max(0, register_backing(channel_, backing.file->fd()));
    if (opens.backing_id > 0) opens.shard = backing.shard;
    if (opens.backing_id == 0)
      spdlog::debug("{}: no passthrough: {}", backing.file->path().native(), std::strerror(errno));
  } else if (opens.shard && opens.shard->was_damaged()) {
    fail("{}: its copy in the cache was damaged while open; close it everywhere and open it again",
         file.reader->file().path);
  }
  ++opens.count;
#ifdef FUSE_CAP_PASSTHROUGH
  info.backing_id = opens.backing_id;
#endif
  // The kernel refuses the two together.
  info.keep_cache = opens.backing_id == 0;
  return opens.backing_id > 0;
}

bool Passthrough::close(const ServedFile& file) {
  decltype(opens_)::node_type last;  // Freed after the lock is released.
  const std::lock_guard lock(mutex_);
  if (--opens_.at(&file).count > 0) return false;
  last = opens_.extract(&file);
  if (last.mapped().backing_id > 0) ::ioctl(channel_, kBackingClose, &last.mapped().backing_id);
  return true;
}

}  // namespace graftfs
