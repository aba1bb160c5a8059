#pragma once

#include "overlay/support/file.h"

namespace graftfs {

// Notices writes to an open file, through inotify. Timestamps alone cannot tell a file that was
// deleted from one that was rewritten, given its old modification time, and then deleted.
class WriteWatch {
 public:
  explicit WriteWatch(const File& file);
  WriteWatch(const WriteWatch&) = delete;
  WriteWatch& operator=(const WriteWatch&) = delete;
  ~WriteWatch();

  // Always false if the user has run out of inotify watches.
  bool saw_write() const;

 private:
  int watch_;
  uint64_t writes_before_;
};

}  // namespace graftfs
