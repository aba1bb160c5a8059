#pragma once

#include "base/spare_cores.h"
#include "fs/engine/file_reader.h"

namespace graftfs {

// Fills the cache with files that nobody has asked for yet. Thread-safe, and no call waits.
//
// It gives way by starting no chunk while a reader is reading, and no more at once than there are
// spare cores. It lowers no thread's priority: a starved thread would hold up each reader that
// needs its chunk or one of its locks, and the end of the process too.
class Warmer {
 public:
  // How long after the last read a load counts as over.
  static constexpr auto kQuietTime = std::chrono::milliseconds(200);

  using Files = std::vector<std::weak_ptr<FileReader>>;

  // A test gives its own count of spare cores.
  explicit Warmer(Engine& engine, std::function<unsigned()> count_spare = nullptr);
  ~Warmer() { stop(); }

  // Fills these in order, in place of those that it was given before.
  void fill(Files files);
  // Starts nothing more. The chunks that are under way are left to the engine.
  void stop();

  Workers& workers() { return worker_; }

 private:
  struct Round;

  // What is computed in one period of SpareCores while no core is spare.
  static constexpr int64_t kTrickleBytes = kMiB;

  void fill_all(const std::shared_ptr<Round>& round, Files files);
  // False if another process is writing the file, so that it has to be tried again.
  bool try_to_fill(const std::shared_ptr<Round>& round, FileReader& file);
  // False if the round is over.
  bool wait_for_turn(Round& round, const CachedShard& shard);

  Engine& engine_;
  // These three belong to the worker.
  SpareCores spare_;
  const std::function<unsigned()> count_spare_;
  Moment next_trickle_;

  std::mutex mutex_;  // Only for `round_`. Taken before a round's, and the worker's.
  std::shared_ptr<Round> round_;
  Workers worker_{"graftfs-warm", 0, 1};
};

}  // namespace graftfs
