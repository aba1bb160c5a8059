#pragma once

#include "fs/batch/cache_job.h"
#include "overlay/source/local/read_lease.h"

namespace graftfs {

// A finished file of the cache with a second name in the folder of `run`. Root can write through
// that name, so the file is lent to one run at a time, and a lease makes a writer wait until the
// cache has another copy. For one thread at a time.
class LentShard {
 public:
  // Null if another process uses the file, or it cannot be linked to `place`.
  static std::unique_ptr<LentShard> lend(Cache& cache, const CacheJob& job,
                                         std::shared_ptr<const FinishedShard> shard,
                                         const Path& place);
  LentShard(const CacheJob& job, std::shared_ptr<const FinishedShard> shard, const Path& place);
  // Removes those of its names that nobody has written through.
  ~LentShard();

  void add_name(const Path& place);
  // Call it often, since a writer is waiting.
  void serve_writer(const std::shared_ptr<Cache>& cache, unsigned threads);

 private:
  const CacheJob& job_;
  const std::shared_ptr<const FinishedShard> shard_;
  std::vector<Path> places_;
  ReadLease lease_{shard_->file()};
  ReadLease::Hold hold_;  // Null on a file system without leases.
};

}  // namespace graftfs
