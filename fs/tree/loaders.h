#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <set>

#include "base/workers.h"

namespace graftfs {

// The processes that use one generation of a view. All those of other PID namespaces count as one,
// with the id 0. Thread-safe.
class Loaders {
 public:
  struct Use {
    size_t open_files = 0;
    std::optional<Moment> last;
  };

  void note_open(pid_t process);
  void note_close(pid_t process);
  // Ends an open with an error, which tells the process that its load is over.
  void note_refusal(pid_t process);
  Use use() const;

  // Forgets the processes that have had nothing open since `time`, and interruptions that are over.
  void forget_before(Moment time);
  // Those that are not forgotten, and those still to be told of an earlier interruption.
  std::set<pid_t> processes() const;

  // These were loading the generation before this one when it was taken from them.
  void interrupt(const std::set<pid_t>& processes);
  // True once for each of them. Since 0 may be many processes, for it this is true until forgotten.
  bool take_interruption(pid_t process);

 private:
  mutable std::mutex mutex_;
  Use use_;
  std::map<pid_t, Use> by_process_;
  std::map<pid_t, Moment> interrupted_;
};

}  // namespace graftfs
