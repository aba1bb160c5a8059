#pragma once

#include <atomic>
#include <mutex>

#include "fs/tree/served_view.h"

namespace graftfs {

// The program's name when it is started as the adviser's helper.
inline constexpr std::string_view kAdviserName = "graftfs-adviser";

// Makes the kernel read ahead of a loader, which it otherwise does by only 128 KiB unless root
// raises that. A helper process gives the advice: a thread of ours that waited for our own mount
// could keep a crashed daemon from ever ending. Thread-safe.
class Adviser {
 public:
  Adviser(const Path& folder, const Engine& engine) : folder_(folder), engine_(engine) {}
  ~Adviser();

  bool is_helper(pid_t process) const { return process != 0 && process == helper_; }
  // Whether this is the helper, opening a file that its loader has left.
  bool is_late(ServedFile& file, pid_t process) const;
  // Takes note of a loader's read through the page cache.
  void follow(ServedFile& file, uint64_t offset);

 private:
  void start_helper();

  const Path& folder_;
  const Engine& engine_;
  std::once_flag started_;
  File socket_;
  std::atomic<pid_t> helper_ = 0;
};

// The helper's whole work. It returns when the daemon has gone.
int give_advice();

}  // namespace graftfs
