#pragma once

#include "base/file.h"

namespace graftfs {

// What this process may use, which in a container is far less than the host has.
struct Machine {
  unsigned cores;
  uint64_t memory;

  // Reads this process's affinity, limit on address space and cgroups, once.
  static const Machine& own();
  // Applies the limits of the cgroups, v1 or v2, that `root`/proc/self/cgroup names, and of their
  // ancestors.
  Machine within_cgroups(const Path& root) const;
};

// How many threads and how much memory each part of graftfs may take. No output byte depends on it.
struct Budget {
  static constexpr unsigned kMostThreads = 256;

  Budget(const Machine& given, unsigned compute_threads);
  // Takes a compute thread for each core, as far as the memory allows.
  explicit Budget(const Machine& given);
  static const Budget& own();

  Machine machine;

  unsigned threads;            // Compute threads.
  unsigned arenas;             // malloc's arenas. Each keeps what was freed into it.
  unsigned io_threads;         // For FUSE requests, for the cache, and for each set of disks.
  unsigned writers;            // Threads that write into the cache.
  unsigned writers_per_shard;  // They share the lock of one inode, but not their checksums.
  unsigned shards_at_once;     // Shards being warmed, or checked and synced.
  unsigned advisers;

  // The kernel queues all readahead of a mount behind this many unanswered requests, so it must be
  // more than a silent Hub or disk collects. Past `congested_requests` it only reads what is waited
  // for.
  unsigned background_requests, congested_requests;

  uint64_t unread_piece_bytes;     // Computed, and waiting for their reader.
  uint64_t read_piece_bytes;       // Kept a while longer, for another reader.
  uint64_t prefetch_bytes;         // Computed ahead of all readers together.
  uint64_t page_in_bytes;          // Source bytes read ahead of each reader.
  uint64_t backlog_bytes;          // Waiting to be written into the cache.
  uint64_t band_bytes;             // Permuted bands, held for the steps that follow.
  uint64_t permute_input_bytes;    // Computed, and held whole while they are permuted.
  uint64_t largest_permute_input;  // Leaves room for the inputs of other readers.
};

}  // namespace graftfs
