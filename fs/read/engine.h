#pragma once

#include <atomic>

#include "fs/cache/janitor.h"
#include "fs/read/piece_cache.h"
#include "fs/read/reductions.h"

namespace graftfs {

// The threads and memory that all the files of a mount share.
struct Engine {
  static constexpr uint64_t kPieceCacheBytes = 64 * kMiB;
  static constexpr unsigned kInputThreads = 8;

  Engine(std::shared_ptr<Cache> shared_cache, unsigned threads)
      : cache(std::move(shared_cache)), compute(threads, "graftfs-compute") {}
  ~Engine() { stop(); }

  // No read is answered after this.
  void stop() {
    compute.stop();
    input.stop();
  }

  std::shared_ptr<Cache> cache;
  // How far the kernel reads ahead of a reader.
  std::atomic<uint64_t> readahead = 128 * kKiB;
  std::atomic<uint64_t> next_file_number = 0;
  PieceCache pieces{kPieceCacheBytes};
  Janitor janitor;
  Workers compute;
  Workers input{kInputThreads, "graftfs-input"};  // These wait for disks and the network.
  ReductionQueue reductions{compute};
};

}  // namespace graftfs
