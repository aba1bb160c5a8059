#pragma once

#include "base/lru.h"
#include "fs/batch/batch.h"
#include "overlay/plan/plan.h"

namespace graftfs {

// Reads a view's tensors into the caller's memory. Jobs write straight into it, and run only on the
// rows that are asked for. Thread-safe.
class TensorReader {
 public:
  struct Entry {
    const PlacedTensor& placed;
    size_t file;      // Counts the view's files that have tensors.
    size_t group;     // The first entry that the same job makes.
    bool has_chunks;  // Otherwise it is read from its sources, and may be mapped.
  };

  struct Request {
    size_t tensor;
    uint64_t offset;
    Bytes out;
    bool is_mapped = false;  // `out` maps the source, so its pages only have to be brought in.
  };

  // The view must outlive it. Chunks come from the cache if it has them, and go there if `stores`.
  TensorReader(const View& view, Cache& cache, bool stores);

  const std::vector<Entry>& entries() const { return entries_; }
  // Covers the names, shapes and bytes of all tensors.
  Digest digest() const;
  uint64_t computed_bytes() const { return computed_bytes_; }

  // No request's memory is touched after it returns or throws.
  void read(Engine& engine, std::span<const Request> requests);
  // Throws if a source of any tensor has changed.
  void check_sources();

 private:
  class Rows;

  std::shared_ptr<CachedShard> shard(size_t file);

  Cache& cache_;
  const bool stores_;
  std::vector<ViewFilePtr> files_;
  std::vector<Entry> entries_;
  std::atomic<uint64_t> computed_bytes_ = 0;
  // Pieces that were made beside the ones asked for, as scales are beside codes, by file and
  // number.
  Lru<std::pair<size_t, size_t>, Buffer> spare_pieces_{32 * kMiB};

  std::mutex mutex_;  // For these two, which are filled at first use. Taken before the cache's.
  std::vector<std::shared_ptr<CachedShard>> shards_;
  std::optional<std::vector<const SourceFile*>> sources_;
};

}  // namespace graftfs
