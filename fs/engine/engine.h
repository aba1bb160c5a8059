#pragma once

#include <atomic>
#include <set>

#include "base/budget.h"
#include "base/lru.h"
#include "base/threads.h"
#include "fs/cache/chunk_map.h"
#include "fs/engine/io_queue.h"
#include "fs/engine/scheduler.h"
#include "fs/engine/write_behind.h"

namespace graftfs {

// The computed pieces that a mount has in memory. Pieces that have been read cannot evict pieces
// that wait for their reader, and the readers share one allowance for prefetch, so a fast reader
// takes nothing from a slow one. Thread-safe.
class PieceMemory {
 public:
  // A number for the file, and the piece's number in it.
  using Key = std::pair<uint64_t, size_t>;

  explicit PieceMemory(const Budget& budget)
      : prefetch_bytes_(budget.prefetch_bytes),
        unread_(budget.unread_piece_bytes),
        read_(budget.read_piece_bytes) {}

  Piece find(const Key& key);
  void add(const Key& key, const Piece& piece);
  // A piece counts as read once the bytes served from it add up to its size.
  void note_served(const Key& key, uint64_t bytes);

  // Counts `reader` as active for the next second.
  void note_reader(uint64_t reader, Moment now);
  // How many bytes to compute ahead of each active reader.
  uint64_t prefetch_share();

 private:
  struct Unread {
    Piece piece;
    mutable std::atomic<uint64_t> served = 0;
  };

  const uint64_t prefetch_bytes_;
  Lru<Key, Unread> unread_;
  Lru<Key, Buffer> read_;

  std::mutex mutex_;  // Only for `last_reads_`.
  std::map<uint64_t, Moment> last_reads_;
};

enum class Purpose : uint8_t {
  Mount,  // Must be able to start up to 16 compute threads. Other purposes need only one.
  Warm,
  Read  // Stores nothing in the cache.
};

// How long a reader may wait for a download of the spans. Null if they need none.
std::optional<std::chrono::seconds> lazy_deadline(const std::vector<SourceSpan>& spans);

// The threads and memory that all files of a mount or command share. Whatever may wait for a disk,
// a lock of the cache or the network runs on an IoQueue or behind `writes`, never on `compute`.
class Engine {
 public:
  // After this long without an answer from the cache's disk, readers do without the cache.
  static constexpr auto kCacheTimeout = std::chrono::seconds(2);

  Engine(std::shared_ptr<Cache> shared_cache, unsigned compute_threads,
         Purpose use = Purpose::Mount);
  ~Engine();

  // The queue for the disks that hold these files, so that one disk stalls no other.
  IoQueue& disks(const std::vector<const SourceFile*>& sources);

  // Brings spans into the page cache, and downloads what is missing by the deadline that counts
  // from `arrival`. `owner` keeps their files alive.
  void load(std::vector<SourceSpan> spans, std::shared_ptr<const void> owner, Urgency urgency,
            Moment arrival, const IoQueue::Then& then);

  // Makes an object whose destructor closes files, and so runs on `background`.
  template <typename T, typename... Arguments>
  std::shared_ptr<T> make_disposed(Arguments&&... arguments) {
    return {new T(std::forward<Arguments>(arguments)...), [this](T* object) {
              background.submit(Urgency::Demand, [last = std::shared_ptr<T>(object)] {});
            }};
  }

  // Enforces deadlines. Call it ten times a second; it never waits.
  void tick();
  // No read is answered after this. It gives the cache `timeout` to take and publish what has been
  // computed. False if a thread is still at work, so that the destructor would wait for it.
  bool stop(std::chrono::milliseconds timeout);

  const std::shared_ptr<Cache> cache;
  const Purpose purpose;
  const Budget budget;
  // How far the kernel reads ahead of a reader.
  std::atomic<uint64_t> readahead = 128 * kKiB;
  std::atomic<uint64_t> next_file_number = 0, reductions_computed = 0;
  // When a reader last asked for weights.
  std::atomic<Moment> last_read = Moment();
  PieceMemory pieces{budget};
  Workers background{"graftfs-tidy", 1, 4};
  Janitor janitor{budget.shards_at_once};
  Workers compute;
  WriteBehind writes{budget, compute};
  IoQueue cache_reads{"graftfs-cache", budget.io_threads, kCacheTimeout};
  // Tasks that write or may take long run here, so that they do not make reads time out.
  IoQueue cache_upkeep{"graftfs-upkeep", 4, kCacheTimeout};
  IoQueue network{"graftfs-network", 32};
  Scheduler scheduler{*this};

 private:
  std::vector<IoQueue*> queues();
  std::vector<Workers*> stop_reading();

  std::mutex mutex_;
  std::map<std::set<dev_t>, std::unique_ptr<IoQueue>> disks_;  // None is ever removed.
  bool stopped_ = false;
};

}  // namespace graftfs
