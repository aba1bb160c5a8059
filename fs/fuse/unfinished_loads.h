#pragma once

#include "fs/tree/tree.h"

namespace graftfs {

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
  std::map<std::pair<pid_t, std::string>, Load> loads_;  // By process and the view's folder.
  size_t next_sweep_ = 0;                                // At this size, the dead are forgotten.
};

}  // namespace graftfs
