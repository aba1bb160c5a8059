#pragma once

#include "base/file.h"

namespace graftfs {

// Notices what this host does to an open file, through inotify. Timestamps alone cannot tell a
// file that was given its old modification time after a write from one that only changed owner.
class WriteWatch {
 public:
  // Counts that only rise. Like events that follow each other may count as one.
  struct Events {
    uint64_t writes = 0;
    // Of the file opened for writing, once its mappings have ended too. A write through a mapping
    // makes no other event.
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
  int watch_;
};

}  // namespace graftfs
