#include "overlay/source/local/change_detector.h"

#include <spdlog/spdlog.h>
#include <sys/inotify.h>
#include <unistd.h>

#include <array>
#include <map>
#include <thread>

namespace graftfs {

// One instance serves the process, since a user may have only a few.
struct WriteWatch::Watches {
  // Never destroyed, since a file may be let go as the process ends. A forked child gets its own,
  // or it would take its parent's events.
  static Watches& own() {
    static std::mutex choosing;
    static Watches* watches = nullptr;
    const std::lock_guard lock(choosing);
    if (watches == nullptr || watches->process != ::getpid()) watches = new Watches;
    return *watches;
  }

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

  const pid_t process = ::getpid();
  std::mutex mutex;
  int fd = ::inotify_init1(IN_NONBLOCK | IN_CLOEXEC);
  std::map<int, Counts> by_watch;
};

WriteWatch::WriteWatch(const File& file, bool with_attributes) : watches_(Watches::own()) {
  const std::lock_guard lock(watches_.mutex);
  watch_ = ::inotify_add_watch(watches_.fd, file.proc_path().c_str(),
                               IN_MODIFY | IN_CLOSE_WRITE | (with_attributes ? IN_ATTRIB : 0));
  const bool is_first = ++watches_.by_watch[watch_].holders == 1;
  if (!is_active() && is_first && (watches_.fd < 0 || errno == ENOSPC)) {
    spdlog::warn(
        "{}: cannot watch it for writes, so only its timestamps will show a change; raise the "
        "limit {}",
        file.path().native(),
        watches_.fd < 0 ? "fs.inotify.max_user_instances" : "fs.inotify.max_user_watches");
  }
}

WriteWatch::~WriteWatch() {
  const std::lock_guard lock(watches_.mutex);
  if (--watches_.by_watch[watch_].holders > 0) return;
  watches_.by_watch.erase(watch_);
  ::inotify_rm_watch(watches_.fd, watch_);
}

WriteWatch::Events WriteWatch::events() const {
  const std::lock_guard lock(watches_.mutex);
  watches_.drain();
  return watches_.by_watch[watch_].events;
}

ChangeDetector::ChangeDetector(const File& file, ReadLease& lease)
    : file_(file),
      system_(FileSystem::of(file)),
      lease_(lease),
      watch_(file, /*with_attributes=*/!system_.is_local),
      accepted_events_(watch_.events()),
      first_(file.status()),
      accepted_time_(nanoseconds(first_.st_ctim)),
      accepted_(first_),
      accepted_place_(place()) {}

ChangeDetector::Sighting ChangeDetector::first_sighting() const {
  Hasher metadata;
  metadata.add(first_.st_nlink).add(first_.st_mode).add(first_.st_uid).add(first_.st_gid);
  return {first_.st_size, nanoseconds(first_.st_mtim), nanoseconds(first_.st_ctim),
          metadata.add(accepted_place_.native()).finish()};
}

// This applies the rules of is_harmless(), in the same order.
void ChangeDetector::continue_from(const Sighting& earlier,
                                   const std::function<ReadLease::Writers()>& past_writers) {
  using Writers = ReadLease::Writers;
  const Sighting now = first_sighting();
  changed_ = now.size != earlier.size || now.modified != earlier.modified;
  if (changed_ || now.changed == earlier.changed) return;
  const Writers present = writers(), past = past_writers();
  const bool sees_all = system_.is_local && past == Writers::None;
  changed_ = present == Writers::Some || past == Writers::Some ||
             (!sees_all && now.metadata == earlier.metadata);
  may_have_writer_ = present == Writers::Unknown;
}

bool ChangeDetector::shows_write(const struct stat& now) const {
  return now.st_size != first_.st_size || nanoseconds(now.st_mtim) != nanoseconds(first_.st_mtim);
}

bool ChangeDetector::has_changed() {
  if (changed_) return true;
  const struct stat now = file_.status();
  return (nanoseconds(now.st_ctim) != accepted_time_ || shows_write(now)) && examine();
}

bool ChangeDetector::poll() {
  if (changed_) return true;
  if (!system_.is_local) {
    const std::lock_guard lock(mutex_);
    if (watch_.events() == accepted_events_) return false;
  }
  return examine();
}

bool ChangeDetector::has_writer() { return writers() == ReadLease::Writers::Some; }

// NFS refuses a lease for reasons of its own.
ReadLease::Writers ChangeDetector::writers() {
  const ReadLease::Writers found = lease_.writers();
  return found == ReadLease::Writers::Some && system_.inodes == FileSystem::Inodes::OnServer
             ? ReadLease::Writers::Unknown
             : found;
}

bool ChangeDetector::examine() {
  const std::lock_guard lock(mutex_);
  if (changed_) return true;
  const WriteWatch::Events before = watch_.events();
  const struct stat now = file_.status();
  if (shows_write(now) || before.writes != accepted_events_.writes ||
      (may_have_writer_ && before.closes != accepted_events_.closes))
    return changed_ = true;
  if (nanoseconds(now.st_ctim) != accepted_time_) return changed_ = !is_harmless(now);
  // Writers that left the times alone wrote nothing. On a stacked file system, though, the close
  // is reported while a mapping lives on.
  if (!system_.is_stacked) accepted_events_.closes = before.closes;
  accepted_events_.attribute_changes = before.attribute_changes;
  return false;
}

// The kernel reports a close before it stops counting the writer. So one that wrote before `now`
// is either refusing us the lease, or among the events that are read after that.
bool ChangeDetector::is_harmless(const struct stat& now) {
  const ReadLease::Writers found = writers();
  if (found == ReadLease::Writers::Some) return false;
  if (!(system_.is_local && watch_.is_active()) && !is_explained(now)) return false;
  const WriteWatch::Events events = watch_.events();
  if (events.writes != accepted_events_.writes || events.closes != accepted_events_.closes)
    return false;
  may_have_writer_ = found == ReadLease::Writers::Unknown;
  accepted_ = now;
  accepted_place_ = place();
  accepted_events_ = events;
  accepted_time_ = nanoseconds(now.st_ctim);
  return true;
}

// Where we do not see every writer, something else must account for the new time.
bool ChangeDetector::is_explained(const struct stat& now) {
  if (now.st_nlink != accepted_.st_nlink || now.st_mode != accepted_.st_mode ||
      now.st_uid != accepted_.st_uid || now.st_gid != accepted_.st_gid)
    return true;
  // The kernel sets the time a moment before it shows the new name or reports the event.
  constexpr int kLooks = 20;
  for (int look = 0; look < kLooks; ++look) {
    if (place() != accepted_place_ ||
        watch_.events().attribute_changes != accepted_events_.attribute_changes)
      return true;
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  return false;
}

// The kernel's name for the open file, which follows renames and shows deletion.
Path ChangeDetector::place() const {
  std::error_code ignored;
  return std::filesystem::read_symlink(file_.proc_path(), ignored);
}

}  // namespace graftfs
