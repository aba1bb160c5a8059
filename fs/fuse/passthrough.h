#pragma once

#include "fs/fuse/libfuse.h"
#include "fs/tree/tree.h"

namespace graftfs {

// Lets the kernel read whole files on disk without asking the server. A backing id belongs to the
// connection and outlives a server, so it is in the ledger from before a handle has it until it is
// closed. Thread-safe.
class Passthrough {
 public:
  Passthrough(Ledger& ledger, FileKeeper& keeper) : ledger_(ledger), keeper_(keeper) {}

  // Throws if the mount has passthrough and this program has not.
  void check_takeover() const;
  // Call it from INIT. Only with `over_stacked` can files on overlayfs or FUSE be passed through.
  void negotiate(fuse_conn_info& connection, bool wanted, bool over_stacked);
  // Finds out whether this process may register files. Call it once INIT is answered.
  void probe(int channel);
  // Empty if it is on.
  const std::string& why_off() const { return why_off_; }

  struct Wants {
    bool backing;                                 // Whether the next open may choose a file.
    std::shared_ptr<const FinishedShard> in_use;  // What the kernel reads for earlier opens.
    bool is_first = false;
  };
  Wants wants(const ServedFile& file);

  // Counts an open and sets its mode in `info`. Returns what it is passed through to, if anything.
  Backing open(const Inode& inode, const Backing& backing, fuse_file_info& info);
  // Returns whether that was the file's last open.
  bool close(const Inode& inode);
  // Counts a predecessor's opens, one for each of `opened`, and closes the ids that none of them
  // has.
  void resume(const std::vector<Inode>& opened);

 private:
  // The kernel wants all opens of an inode in one mode, so the first one chooses.
  struct Opens {
    size_t count = 0;
    int backing_id = 0;  // Positive if they are passed through.
    std::shared_ptr<const FinishedShard> shard;
    uint64_t kept_shard = 0;  // Its id in the keeper, so that a successor can tell damage too.
  };

  void begin_passing(const Inode& inode, const Backing& backing, Opens& opens);

  Ledger& ledger_;
  FileKeeper& keeper_;
  int channel_ = -1;
  std::string why_off_;

  std::mutex mutex_;  // Only for `opens_`. No file is closed under it.
  std::map<const ServedFile*, Opens> opens_;
};

}  // namespace graftfs
