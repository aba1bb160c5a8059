#pragma once

#include "fs/fuse/libfuse.h"
#include "fs/tree/served_view.h"

namespace graftfs {

// Lets the kernel read whole files on disk without asking the daemon. Thread-safe.
class Passthrough {
 public:
  // Call it from INIT. Only with `over_stacked` can files on overlayfs or FUSE be passed through.
  void negotiate(fuse_conn_info& connection, bool wanted, bool over_stacked);
  // Finds out whether this process may register files. Call it once INIT is answered.
  void probe(int channel);
  // Empty if it is on.
  const std::string& why_off() const { return why_off_; }

  // Counts an open and sets its mode in `info`. Returns whether it is passed through.
  bool open(ServedFile& file, const Backing& backing, fuse_file_info& info) const;
  void close(ServedFile& file) const;

 private:
  int channel_ = -1;
  std::string why_off_;
};

}  // namespace graftfs
