#include "overlay/source/local/write_watch.h"

#include <spdlog/spdlog.h>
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
    uint64_t holders = 0;
    WriteWatch::Events events;
  };

  void drain() {
    // An event on a file has no name, so all have one size.
    std::array<char, sizeof(inotify_event)> bytes alignas(inotify_event){};
    while (::read(fd, bytes.data(), bytes.size()) > 0) {
      const auto& event = *reinterpret_cast<const inotify_event*>(bytes.data());
      if ((event.mask & IN_Q_OVERFLOW) != 0) {
        // Any file may have had a writer.
        for (auto& [watch, counts] : by_watch) ++counts.events.closes;
      } else if (const auto found = by_watch.find(event.wd); found != by_watch.end()) {
        WriteWatch::Events& events = found->second.events;
        if ((event.mask & IN_MODIFY) != 0) ++events.writes;
        if ((event.mask & IN_CLOSE_WRITE) != 0) ++events.closes;
        if ((event.mask & IN_ATTRIB) != 0) ++events.attribute_changes;
      }
    }
  }

  std::mutex mutex;
  int fd = ::inotify_init1(IN_NONBLOCK | IN_CLOEXEC);
  std::map<int, Counts> by_watch;
};

Watches& process_watches() {
  // Never destroyed, since a file may be let go as the process ends.
  static Watches& watches = *new Watches;
  return watches;
}

}  // namespace

WriteWatch::WriteWatch(const File& file, bool with_attributes) {
  Watches& watches = process_watches();
  const std::lock_guard lock(watches.mutex);
  watch_ = ::inotify_add_watch(watches.fd, file.proc_path().c_str(),
                               IN_MODIFY | IN_CLOSE_WRITE | (with_attributes ? IN_ATTRIB : 0));
  const bool is_first = ++watches.by_watch[watch_].holders == 1;
  if (!is_active() && is_first && (watches.fd < 0 || errno == ENOSPC)) {
    spdlog::warn(
        "{}: cannot watch it for writes, so only its timestamps will show a change; raise the "
        "limit {}",
        file.path().native(),
        watches.fd < 0 ? "fs.inotify.max_user_instances" : "fs.inotify.max_user_watches");
  }
}

WriteWatch::~WriteWatch() {
  Watches& watches = process_watches();
  const std::lock_guard lock(watches.mutex);
  if (--watches.by_watch[watch_].holders > 0) return;
  watches.by_watch.erase(watch_);
  ::inotify_rm_watch(watches.fd, watch_);
}

WriteWatch::Events WriteWatch::events() const {
  Watches& watches = process_watches();
  const std::lock_guard lock(watches.mutex);
  watches.drain();
  return watches.by_watch[watch_].events;
}

}  // namespace graftfs
