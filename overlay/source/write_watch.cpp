#include "overlay/source/write_watch.h"

#include <fmt/core.h>
#include <sys/inotify.h>
#include <unistd.h>

#include <array>
#include <map>
#include <mutex>

namespace graftfs {
namespace {

// One instance serves the process, since a user may have only a few.
struct Watches {
  struct Counts {
    uint64_t holders = 0, writes = 0;
  };

  void drain() {
    // An event on a file has no name, so all have one size.
    std::array<char, sizeof(inotify_event)> bytes alignas(inotify_event){};
    while (::read(fd, bytes.data(), bytes.size()) > 0) {
      const auto& event = *reinterpret_cast<const inotify_event*>(bytes.data());
      if ((event.mask & IN_Q_OVERFLOW) != 0) {
        for (auto& [watch, counts] : by_watch) ++counts.writes;
      } else if ((event.mask & IN_MODIFY) != 0 && by_watch.contains(event.wd)) {
        ++by_watch[event.wd].writes;
      }
    }
  }

  std::mutex mutex;
  int fd = ::inotify_init1(IN_NONBLOCK | IN_CLOEXEC);
  std::map<int, Counts> by_watch;
};

Watches& process_watches() {
  static Watches watches;
  return watches;
}

}  // namespace

WriteWatch::WriteWatch(const File& file) {
  Watches& watches = process_watches();
  const std::lock_guard lock(watches.mutex);
  watches.drain();
  watch_ = ::inotify_add_watch(watches.fd, fmt::format("/proc/self/fd/{}", file.fd()).c_str(),
                               IN_MODIFY);
  Watches::Counts& counts = watches.by_watch[watch_];
  ++counts.holders;
  writes_before_ = counts.writes;
}

WriteWatch::~WriteWatch() {
  Watches& watches = process_watches();
  const std::lock_guard lock(watches.mutex);
  if (--watches.by_watch[watch_].holders > 0) return;
  watches.by_watch.erase(watch_);
  ::inotify_rm_watch(watches.fd, watch_);
}

bool WriteWatch::saw_write() const {
  Watches& watches = process_watches();
  const std::lock_guard lock(watches.mutex);
  watches.drain();
  return watches.by_watch[watch_].writes != writes_before_;
}

}  // namespace graftfs
