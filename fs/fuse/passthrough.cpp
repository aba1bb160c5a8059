#include "fs/fuse/passthrough.h"

#include <sys/ioctl.h>

#include <cstring>

#include "base/log.h"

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

#ifdef FUSE_CAP_PASSTHROUGH
constexpr bool kHasPassthrough = true;
#else
constexpr bool kHasPassthrough = false;
#endif

int register_backing(int channel, int fd) {
  const BackingMap map{fd};
  return ::ioctl(channel, kBackingOpen, &map);
}

void close_backing(int channel, int id) { ::ioctl(channel, kBackingClose, &id); }

constexpr const char* kWhyOffKey = "why no passthrough";
constexpr const char* kBackingPrefix = "backing/";

std::string backing_key(uint64_t number) { return kBackingPrefix + std::to_string(number); }

}  // namespace

void Passthrough::check_takeover() const {
  if (!kHasPassthrough && ledger_.get(kWhyOffKey).is_null())
    fail("the mount has kernel passthrough, for which this graftfs would need libfuse 3.17");
}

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
  // The first server's INIT has decided it for the life of the mount.
  if (const Json why = ledger_.get(kWhyOffKey); !why.is_null()) why_off_ = why;
  // The kernel checks the privilege before it looks at the descriptor.
  if (why_off_.empty() && register_backing(channel_, -1) < 0 && errno != EBADF)
    why_off_ = "it needs root (CAP_SYS_ADMIN); shared pages need none";
  if (!why_off_.empty()) ledger_.put(kWhyOffKey, why_off_);
}

Passthrough::Wants Passthrough::wants(const ServedFile& file) {
  const std::lock_guard lock(mutex_);
  const auto found = opens_.find(&file);
  return found == opens_.end() ? Wants{why_off_.empty(), nullptr, true}
                               : Wants{false, found->second.shard};
}

// Needs `mutex_`.
void Passthrough::begin_passing(const Inode& inode, const Backing& backing, Opens& opens) {
  opens.backing_id = std::max(0, register_backing(channel_, backing.file()->fd()));
  if (opens.backing_id == 0)
    return logger().debug("{}: no passthrough: {}", backing.file()->path().native(),
                          std::strerror(errno));
  ledger_.put("last backing id", opens.backing_id);
  opens.shard = backing.shard;
  if (opens.shard) opens.kept_shard = keeper_.keep(opens.shard->file());
  ledger_.put(backing_key(inode.number), Json::array({opens.backing_id, opens.kept_shard}));
}

Backing Passthrough::open(const Inode& inode, const Backing& backing, fuse_file_info& info) {
  const ServedFile& file = *inode.file;
  const std::lock_guard lock(mutex_);
  Opens& opens = opens_[&file];
  if (opens.count == 0 && why_off_.empty() && backing.file() != nullptr) {
    begin_passing(inode, backing, opens);
  } else if (opens.shard && opens.shard->trust() == FinishedShard::Trust::Damaged) {
    fail("{}: its copy in the cache was damaged while open; close it everywhere and open it again",
         file.reader->file().path);
  }
  ++opens.count;
#ifdef FUSE_CAP_PASSTHROUGH
  info.backing_id = opens.backing_id;
#endif
  // The kernel refuses the two together.
  info.keep_cache = opens.backing_id == 0;
  if (opens.backing_id == 0) return {};
  return {file.reader->file().whole_source(), opens.shard};
}

bool Passthrough::close(const Inode& inode) {
  decltype(opens_)::node_type last;  // Freed after the lock is released.
  const std::lock_guard lock(mutex_);
  if (--opens_.at(inode.file.get()).count > 0) return false;
  last = opens_.extract(inode.file.get());
  if (last.mapped().backing_id == 0) return true;
  close_backing(channel_, last.mapped().backing_id);
  ledger_.erase(backing_key(inode.number));
  if (last.mapped().shard) keeper_.drop(last.mapped().kept_shard);
  return true;
}

void Passthrough::resume(const std::vector<Inode>& opened) {
  const std::lock_guard lock(mutex_);
  std::set<int> in_use;
  for (const Inode& inode : opened) {
    Opens& opens = opens_[inode.file.get()];
    const Json record = ledger_.get(backing_key(inode.number));
    if (opens.count++ > 0 || record.is_null()) continue;
    from_list(record, opens.backing_id, opens.kept_shard);
    in_use.insert(opens.backing_id);
    if (File shard =
            opens.kept_shard == 0 ? File() : keeper_.fetch(opens.kept_shard, "a cached shard"))
      opens.shard = inode.file->reader->cached().adopt_finished(std::move(shard));
  }
  for (const uint64_t number : ledger_.numbers(kBackingPrefix)) {
    const int id = ledger_.get(backing_key(number)).at(0);
    if (in_use.contains(id)) continue;
    close_backing(channel_, id);
    ledger_.erase(backing_key(number));
  }
  // The kernel gives out ids in order, so only these two may have been made and not yet recorded.
  const Json recorded = ledger_.get("last backing id");
  const int last = recorded.is_null() ? 0 : recorded.get<int>();
  for (const int id : {last, last + 1})
    if (!in_use.contains(id)) close_backing(channel_, id);
}

}  // namespace graftfs
