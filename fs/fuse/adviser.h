#pragma once

#include <atomic>
#include <mutex>

#include "fs/tree/served_view.h"

namespace graftfs {

// The program's name when it is started as the adviser's helper.
inline constexpr std::string_view kAdviserName = "graftfs-adviser";

// Makes the kernel read ahead of a loader, which it otherwise does by only 128 KiB unless root
// raises that. A helper process gives the advice: a thread of ours that waited for our own mount
// could keep a crashed daemon from ever ending. Without advice, a renamed view takes about three
// times as long to load cold at that readahead, and 1.6 times as long warm. Thread-safe.
class Adviser {
 public:
  Adviser(const Path& folder, Engine& engine);
  ~Adviser();

  bool is_helper(pid_t process) const { return process != 0 && process == helper_; }
  // Takes note of a loader's read through the page cache.
  void note_read(const ServedFile& file, uint64_t offset);
  void note_last_close(const ServedFile& file);
  // Whether a loader has read it since it was last closed. Otherwise advice about it is outdated.
  bool is_being_read(const ServedFile& file);

  // Reaps a helper that has ended, and starts one if it is wanted. Call it often. It may wait for
  // the disk that holds the program.
  void keep_helper();

 private:
  struct Block {
    bool read = false, advised = false;
  };

  // Marks `block` as read, and returns the blocks that have now become worth advising.
  std::vector<size_t> blocks_to_advise(const ServedFile& file, size_t block);
  void start_helper();

  const Path& folder_;
  Engine& engine_;
  // Both ends stay open, so that advice waits for a helper that is yet to start.
  File socket_, helper_socket_;
  std::atomic<bool> is_wanted_ = false;
  std::atomic<pid_t> helper_ = 0;

  std::mutex blocks_mutex_;  // Only for `blocks_`.
  std::map<const ServedFile*, std::vector<Block>> blocks_;

  std::mutex mutex_;  // Held to start or reap the helper.
  Moment next_start_;
  std::chrono::milliseconds pause_{};
};

// The helper's whole work. It returns when the daemon has gone.
int give_advice();

}  // namespace graftfs
