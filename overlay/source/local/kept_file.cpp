#include "overlay/source/local/kept_file.h"

#include <fcntl.h>
#include <sys/inotify.h>

#include <mutex>
#include <set>

namespace graftfs {
namespace {

// The kernel has one watch for a file, however many plans have opened it.
struct KeptWatches {
  std::mutex mutex;
  std::multiset<int> held;
};

KeptWatches& kept_watches() {
  // Never destroyed, since a file may be let go as the process ends.
  static KeptWatches& watches = *new KeptWatches;
  return watches;
}

// Gives the number of the watch that the file has, if it has one.
int watch_for_first_write(const FileKeeper& keeper, const File& file) {
  return ::inotify_add_watch(keeper.inotify().fd(), file.proc_path().c_str(),
                             IN_MODIFY | IN_CLOSE_WRITE | IN_ONESHOT | IN_MASK_ADD);
}

// A lease belongs to the open file, so one on the keeper's would outlive a server that dies. Only
// a file that this user may no longer open is shared with it.
File open_anew(const File& file) {
  const int fd = ::open(file.proc_path().c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  return File::adopt(fd >= 0 ? fd : ::fcntl(file.fd(), F_DUPFD_CLOEXEC, 0), file.path());
}

}  // namespace

KeptFile::KeptFile(std::shared_ptr<FileKeeper> keeper, const File& file)
    : keeper_(std::move(keeper)), ticket_{keeper_->keep(open_anew(file)), -1} {
  const std::lock_guard lock(kept_watches().mutex);
  kept_watches().held.insert(ticket_.watch = watch_for_first_write(*keeper_, file));
}

KeptFile::KeptFile(std::shared_ptr<FileKeeper> keeper, Ticket ticket)
    : keeper_(std::move(keeper)), ticket_(ticket) {
  const std::lock_guard lock(kept_watches().mutex);
  kept_watches().held.insert(ticket_.watch);
}

KeptFile::~KeptFile() {
  keeper_->drop(ticket_.id);
  KeptWatches& watches = kept_watches();
  const std::lock_guard lock(watches.mutex);
  watches.held.erase(watches.held.find(ticket_.watch));
  if (keeper_->may_drop() && !watches.held.contains(ticket_.watch))
    ::inotify_rm_watch(keeper_->inotify().fd(), ticket_.watch);
}

File KeptFile::open(FileKeeper& keeper, Ticket ticket, const Path& path) {
  const File kept = keeper.fetch(ticket.id, path);
  if (!kept) fail("{}: the keeper no longer has it open", path.native());
  return open_anew(kept);
}

KeptFile::Writers KeptFile::writers(const FileKeeper& keeper, Ticket ticket, const File& file) {
  const int watch = ticket.watch < 0 ? -1 : watch_for_first_write(keeper, file);
  if (watch < 0) return Writers::Unknown;
  return watch == ticket.watch ? Writers::None : Writers::Some;
}

}  // namespace graftfs
