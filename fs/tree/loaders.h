#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <set>

#include "base/threads.h"
#include "fs/tree/ledger.h"

namespace graftfs {

// The processes that use one generation of a view. Processes of other PID namespaces count as one,
// with the id 0. The ledger has all of this but the counts of open files. Thread-safe.
class Loaders {
 public:
  struct Use {
    size_t open_files = 0;
    std::optional<Moment> last;
  };

  // Starts with what the ledger has.
  Loaders(Ledger& ledger, uint64_t generation);
  // The prefix of a generation's keys in the ledger.
  static std::string prefix_of(uint64_t generation);

  void note_open(pid_t process) { note_use(process, 1); }
  void note_close(pid_t process) { note_use(process, -1); }
  // A loader that had to wait for a server was not idle meanwhile.
  void leave_out(std::chrono::nanoseconds outage);
  // Ends an open with an error, which tells the process that its load is over.
  void note_refusal(pid_t process);
  Use use() const;
  void note_passthrough();
  bool has_passed_through() const { return has_passed_through_; }

  // Forgets the processes that have had nothing open since `time`, and interruptions that are over.
  void forget_before(Moment time);
  // The processes that are not forgotten, or are still to be told of an earlier interruption.
  std::set<pid_t> processes() const;

  // Notes the processes that were loading the previous generation when it was replaced.
  void interrupt(const std::set<pid_t>& processes);
  // Returns true once for each interrupted process. The id 0 may be many processes, so for 0 it
  // stays true until that is forgotten.
  bool take_interruption(pid_t process);
  // Until the process has had its error, a successor would give it again.
  void note_told(pid_t process);

 private:
  std::string key(std::string_view kind, pid_t process) const;
  void note_use(pid_t process, int opened);

  Ledger& ledger_;
  const std::string prefix_;
  std::atomic<bool> has_passed_through_;

  mutable std::mutex mutex_;
  Use use_;
  std::map<pid_t, Use> by_process_;
  std::map<pid_t, Moment> interrupted_;
};

}  // namespace graftfs
