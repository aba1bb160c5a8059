#pragma once

#include <unordered_map>

#include "fs/fuse/shared_pages.h"
#include "fs/tree/tree.h"

namespace graftfs {

// An open file or folder.
struct Handle {
  Inode inode;
  OpenMode mode;
  pid_t process = 0;
  std::string text = {};
  std::vector<FolderEntry> entries = {};
};

// What the kernel has open. Each handle is in the ledger from before its OPEN is answered until its
// RELEASE has come. Its id is that of the OPEN, so one that is sent again finds what a predecessor
// made of it. Thread-safe.
class Handles {
 public:
  using Ptr = std::shared_ptr<const Handle>;

  explicit Handles(Ledger& ledger) : ledger_(ledger) {}

  // The generations of the files that the ledger lists as open.
  std::set<uint64_t> recorded_generations() const;
  // Takes over a predecessor's handles, and returns them. A handle whose file has come out
  // differently is left out.
  std::vector<Ptr> resume(const std::map<uint64_t, ServedViewPtr>& views, const Tree& tree);

  void add(uint64_t id, Handle handle);
  void remove(uint64_t id);
  // Null if there is none.
  Ptr find(uint64_t id) const;
  std::optional<Inode> find_inode(uint64_t number) const;

 private:
  Ledger& ledger_;

  mutable std::mutex mutex_;
  // Owned here, since the kernel sends no RELEASE for what is open when the mount ends.
  std::unordered_map<uint64_t, Ptr> handles_;
};

// Remembers which shards a process has opened in its last load. However long it pauses
// between two, it cannot then finish with those of a view that has replaced the first. Thread-safe.
class UnfinishedLoads {
 public:
  // False if this open would go on with a load of other bytes.
  bool admit(const Inode& inode, pid_t process);
  // The process has been told that its load is over.
  void forget(const Inode& inode, pid_t process);

 private:
  struct Load {
    uint64_t generation = 0;
    size_t shards = 0;                     // How many that generation has.
    std::string first;                     // To open this shard again starts another load.
    std::map<std::string, Digest> opened;  // By path.
  };

  std::mutex mutex_;
  std::map<std::pair<pid_t, ViewPlace>, Load> loads_;
  size_t next_sweep_ = 0;  // At this size, the dead are forgotten.
};

}  // namespace graftfs
