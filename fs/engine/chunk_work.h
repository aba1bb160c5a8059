#pragma once

#include "fs/cache/cached_shard.h"
#include "fs/engine/work.h"

namespace graftfs {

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

}  // namespace graftfs
