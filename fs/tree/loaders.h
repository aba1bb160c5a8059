#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <set>

#include "fs/read/workers.h"

namespace graftfs {

// The processes that use one generation of a view. All those of other PID namespaces count as one,
// with the id 0. Thread-safe.
class Loaders {
 public:
  struct Use {
    size_t open_files = 0;
    std::optional<Moment> last;
  };

  // `file` is the kernel's number for it.
  void note_open(pid_t process, uint64_t file);
  void note_close(pid_t process, uint64_t file);
  // Ends an open with an error, which tells the process that its load is over.
  void note_refusal(pid_t process, uint64_t file);
  Use use() const;

  // Forgets the files that were closed before `time`, and interrupted processes that have ended.
  void forget_before(Moment time);
  // Those who have one of the files open, or had and are not forgotten, and those still to be told
  // of an earlier interruption.
  std::set<pid_t> users_of(const std::set<uint64_t>& files) const;

  // These were loading the generation before this one when it was taken from them.
  void interrupt(const std::set<pid_t>& processes);
  // True once for each of them.
  bool take_interruption(pid_t process);

 private:
  mutable std::mutex mutex_;
  Use use_;
  std::map<std::pair<pid_t, uint64_t>, Use> by_process_and_file_;
  std::set<pid_t> interrupted_;
};

}  // namespace graftfs
