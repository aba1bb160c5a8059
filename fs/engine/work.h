#pragma once

#include "base/threads.h"
#include "fs/cache/cached_shard.h"
#include "fs/cache/chunk_map.h"

namespace graftfs {

class Engine;
class Work;
using WorkPtr = std::shared_ptr<Work>;
using Pieces = std::vector<Piece>;

struct WorkResult {
  Pieces pieces;
  std::string error;      // Empty on success.
  bool is_fresh = false;  // Computed, and not found.
  // If a download missed its deadline, waiters that came after this moment still have time.
  Moment retry_after = Moment::max();
};

// What the scheduler computes: a chunk, a reduction or a part of one, or a share of a comparison.
// Any method may throw, which fails the work. Only load() may wait. All but compute() and keep()
// may be called more than once, even at the same time.
class Work {
 public:
  // The object that the work belongs to and keeps alive, and the work's number in it. Work with
  // equal keys is done once.
  using Key = std::pair<const void*, size_t>;

  explicit Work(Key own_key) : key(std::move(own_key)) {}
  virtual ~Work() = default;

  // The result, if it is in memory.
  virtual std::optional<Pieces> recall() { return std::nullopt; }
  // The result, if it is in the cache. load() is called only if may_be_cached().
  virtual bool may_be_cached() const { return false; }
  virtual std::optional<Pieces> load() { return std::nullopt; }

  // Other work that must be done first. It is asked again until it gives none.
  virtual std::vector<WorkPtr> next_parts() { return {}; }
  virtual Needs needs() const { return {}; }
  virtual Pieces compute() = 0;

  // Gets a successful result before the waiters do. Until it calls `done`, the scheduler holds the
  // result for those who come later.
  virtual void keep(const WorkResult& /*result*/, const Workers::Task& done) { done(); }

  const Key key;
};

// Gives the pieces of one chunk of a file, from the cache or by running its job. It stores nothing.
class ChunkWork : public Work {
 public:
  ChunkWork(std::shared_ptr<CachedShard> shard, size_t index)
      : Work({shard.get(), index}), shard_(std::move(shard)), index_(index) {}

  bool may_be_cached() const override { return shard_->may_have(index_); }
  std::optional<Pieces> load() override;
  Needs needs() const override;
  Pieces compute() override;

 protected:
  // All of the chunk's pieces, or nothing.
  std::optional<Pieces> gather(const std::function<Piece(size_t slot)>& find) const;

  const std::shared_ptr<CachedShard> shard_;
  const size_t index_;
};

// A reduction over less input is computed about as quickly as it is stored.
inline constexpr uint64_t kLeastStoredReductionBytes = 8 * kMiB;

// Makes a reduction ready: from the cache, or from parts that all compute threads share.
WorkPtr reduction_work(Engine& engine, const Reduction& reduction);

}  // namespace graftfs
