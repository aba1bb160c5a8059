#pragma once

#include <pthread.h>

#include <optional>

#include "preload/protocol.h"

namespace graftfs {

// A descriptor that the program has open on a mount. The library keeps no descriptor and takes no
// lock, so it is safe across fork, in signal handlers, and whatever the program closes.
struct OpenViewFile {
  static std::optional<OpenViewFile> of(int fd);

  // A mount that does not share, or does not answer, has no run.
  SharedRun find_run(const RunQuery& query) const;
  void report(uint64_t mapped_bytes, uint64_t read_bytes) const;
  void report_refusal(const SharedRun& run, int error) const;

  int fd;
  uint64_t device, inode, size;
};

// A thread that was cancelled in the library would leave a descriptor open.
class NoCancellation {
 public:
  NoCancellation() { ::pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &before_); }
  NoCancellation(const NoCancellation&) = delete;
  NoCancellation& operator=(const NoCancellation&) = delete;
  ~NoCancellation() { ::pthread_setcancelstate(before_, nullptr); }

 private:
  int before_ = 0;
};

// The file of a run, open for a moment.
class RunFile {
 public:
  // If it is not the very file that the mount vouched for, this is false and errno says why.
  explicit RunFile(const SharedRun& run);
  RunFile(const RunFile&) = delete;
  RunFile& operator=(const RunFile&) = delete;
  ~RunFile();

  explicit operator bool() const { return is_usable_; }
  int fd() const { return fd_; }
  // Sets errno if it is not.
  bool is_unchanged() const;

 private:
  const SharedRun& run_;
  int fd_;
  bool is_usable_;
};

}  // namespace graftfs
