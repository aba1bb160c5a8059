#pragma once

#include "base/file.h"

namespace graftfs {

// What this process may use, which in a container is far less than the host has.
struct Machine {
  unsigned cores;
  uint64_t memory;

  // By its affinity, its limit on address space and its cgroups. Read once.
  static const Machine& own();
  // Lowered to the limits of the cgroups, v1 or v2, that `root`/proc/self/cgroup names, and of all
  // above them.
  Machine within_cgroups(const Path& root) const;
};

// How many threads and how much memory each part of graftfs may take. No output byte depends on it.
struct Budget {
  static constexpr unsigned kMostThreads = 256;

  Budget(const Machine& given, unsigned compute_threads);
  // With a compute thread for each core that there is memory for.
  explicit Budget(const Machine& given);
  static const Budget& own();

  Machine machine;

  unsigned threads;            // That compute.
  unsigned arenas;             // Of malloc. Each hoards what was freed into it.
  unsigned io_threads;         // For FUSE requests, for the cache, and for each set of disks.
  unsigned writers;            // Into the cache.
  unsigned writers_per_shard;  // They share the lock of one inode, but not their checksums.
  unsigned shards_at_once;     // That are warmed, or checked and synced.
  unsigned advisers;

  // The kernel queues all readahead of a mount behind this many unanswered requests, so it must be
  // more than a silent Hub or disk collects. Past the second it only reads what is waited for.
  unsigned background_requests, congested_requests;

  uint64_t unread_piece_bytes;     // Computed, and waiting for their reader.
  uint64_t read_piece_bytes;       // Kept a while longer, for another reader.
  uint64_t prefetch_bytes;         // Computed ahead of all readers together.
  uint64_t page_in_bytes;          // Of sources, read ahead of each reader.
  uint64_t backlog_bytes;          // Waiting to be written into the cache.
  uint64_t band_bytes;             // Of permuted tensors, for the steps that follow.
  uint64_t permute_input_bytes;    // Computed, and held whole while they are permuted.
  uint64_t largest_permute_input;  // So that those of several readers fit beside each other.
};

}  // namespace graftfs
