#pragma once

#include "base/threads.h"
#include "fs/fuse/passthrough.h"
#include "fs/handover/keeper_link.h"

namespace graftfs {

// Notices when a file changes under a reader that bypasses the server, and tells the log, `status`
// and the keeper. A file is watched from before its reader gets it, until it is found unchanged
// after the last reader has let go; the ledger has it for all that time. Thread-safe.
class DirectReaders {
 public:
  DirectReaders(KeeperLink& keeper, Passthrough& passthrough, std::chrono::milliseconds settle)
      : keeper_(keeper), passthrough_(passthrough), settle_(settle) {}

  // Call it before the reader is answered.
  void note(const Inode& inode, pid_t process, const Backing& backing);
  // Takes over what a predecessor was watching.
  void resume(const std::map<uint64_t, ServedViewPtr>& views);

  // Call it often; it never waits.
  void tick();
  // Calls `then` once all files have been looked at, or their disk has proved to be stalled.
  void look(const Workers::Task& then);
  // Looks a last time. False if that has not ended in time, so that a thread is still at work.
  bool stop();

 private:
  struct Use {
    Inode inode;
    std::vector<Backing> backings;
    std::set<pid_t> processes;
    uint64_t notes = 0;
    std::vector<uint64_t> kept_shards;  // Their ids in the keeper.
  };
  using Uses = std::map<uint64_t, Use>;  // By inode number.

  struct Changed {
    Inode inode;  // Its view owns the source.
    Backing backing;
    Settling settling = {};
  };

  void look_now();
  std::set<uint64_t> find_held(Uses& uses) const;
  void report(const Use& use, std::string_view change);
  // Returns whether it has changed.
  bool report_change(const Use& use);

  KeeperLink& keeper_;
  Passthrough& passthrough_;
  const std::chrono::milliseconds settle_;

  std::mutex mutex_;  // Only for `uses_`. Taken before the ledger's and the keeper's.
  Uses uses_;
  std::atomic<bool> has_work_ = false;

  // Only the queue's thread uses these two.
  std::vector<Changed> changed_;
  Pace pace_{std::chrono::milliseconds(50)};
  IoQueue queue_{"graftfs-direct", 1, Engine::kCacheTimeout};
};

}  // namespace graftfs
