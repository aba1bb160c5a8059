#pragma once

#include <atomic>
#include <functional>
#include <mutex>

#include "base/digest.h"
#include "base/file.h"
#include "overlay/source/local/file_system.h"
#include "overlay/source/local/read_lease.h"

namespace graftfs {

// Notices what this host does to an open file, through inotify. Timestamps alone cannot tell a
// file that was given its old modification time after a write from one that only changed owner.
class WriteWatch {
 public:
  // Counts that only rise. Consecutive events of one kind may count as one.
  struct Events {
    uint64_t writes = 0;
    // Counts the closes of opens for writing, each once its mappings have ended too. A write
    // through a mapping makes no other event.
    uint64_t closes = 0;
    uint64_t attribute_changes = 0;

    bool operator==(const Events&) const = default;
  };

  WriteWatch(const File& file, bool with_attributes);
  WriteWatch(const WriteWatch&) = delete;
  WriteWatch& operator=(const WriteWatch&) = delete;
  ~WriteWatch();

  // False if the user has run out of inotify instances or watches. No event is seen then.
  bool is_active() const { return watch_ >= 0; }
  Events events() const;

 private:
  struct Watches;

  Watches& watches_;
  int watch_;
};

// Decides whether an open file may have been written. Every write gives it a new change time, but
// so does chmod; that is let pass only where a write can be ruled out. Thread-safe.
class ChangeDetector {
 public:
  // What the detector of a successor needs.
  struct Sighting {
    int64_t size, modified, changed;
    Digest metadata;  // Covers its links, mode, owners and name.
  };

  ChangeDetector(const File& file, ReadLease& lease);

  // Call these before any other thread has the detector.
  Sighting first_sighting() const;
  // Also counts what has happened since a predecessor's sighting. `past_writers` says who has had
  // the file since.
  void continue_from(const Sighting& earlier,
                     const std::function<ReadLease::Writers()>& past_writers);

  const FileSystem& file_system() const { return system_; }
  // The state that has_changed() compares with.
  const struct stat& first_status() const { return first_; }

  // False means that all that was read before the call is as it was at first. True is final.
  bool has_changed();
  // Like has_changed(), for a caller that has read nothing. It asks no server unless this host gave
  // cause.
  bool poll();
  // Whether the file is known to be open for writing.
  bool has_writer();

 private:
  bool examine();
  bool shows_write(const struct stat& now) const;
  bool is_harmless(const struct stat& now);
  bool is_explained(const struct stat& now);
  ReadLease::Writers writers();
  Path place() const;

  const File& file_;
  const FileSystem system_;
  ReadLease& lease_;
  const WriteWatch watch_;
  WriteWatch::Events accepted_events_;  // Needs `mutex_`.
  const struct stat first_;             // Taken once the watch has begun.
  std::atomic<int64_t> accepted_time_;
  std::atomic<bool> changed_ = false;

  std::mutex mutex_;  // Taken before the lease's and the watch's.
  // The file as it was when it was last found unwritten.
  struct stat accepted_;
  Path accepted_place_;
  // Whether a new time was let pass when a mapping's writer could not be ruled out.
  bool may_have_writer_ = false;
};

}  // namespace graftfs
