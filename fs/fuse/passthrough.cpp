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
    why_off_ = "it needs root (CAP_SYS_ADMIN); --symlinks is as fast for whole source shards";
}

bool Passthrough::open(ServedFile& file, const Backing& backing, fuse_file_info& info) const {
  const std::lock_guard lock(file.mutex);
  if (file.opens == 0 && why_off_.empty() && backing.file != nullptr) {
    file.backing = backing;
    file.backing_id = std::max(0, register_backing(channel_, backing.file->fd()));
    if (file.backing_id == 0)
      spdlog::debug("{}: no passthrough: {}", backing.file->path().native(), std::strerror(errno));
  } else if (file.backing_id > 0 && file.backing.shard && file.backing.shard->was_damaged()) {
    fail("{}: its copy in the cache was damaged while open; close it everywhere and open it again",
         file.reader->file().path);
  }
  ++file.opens;
#ifdef FUSE_CAP_PASSTHROUGH
  info.backing_id = file.backing_id;
#endif
  // The kernel refuses the two together.
  info.keep_cache = file.backing_id == 0;
  return file.backing_id > 0;
}

void Passthrough::close(ServedFile& file) const {
  const std::lock_guard lock(file.mutex);
  if (--file.opens > 0) return;
  if (file.backing_id > 0) ::ioctl(channel_, kBackingClose, &file.backing_id);
  file.backing_id = 0;
  file.backing = {};
  file.blocks.clear();
}

}  // namespace graftfs
