#include "base/budget.h"

#include <algorithm>

namespace graftfs {
namespace {

constexpr uint64_t kMemoryPerThread = 128 * kMiB;

unsigned threads_for(const Machine& machine) {
  return std::clamp<uint64_t>(machine.memory / kMemoryPerThread, 1,
                              std::min(machine.cores, Budget::kMostThreads));
}

}  // namespace

Budget::Budget(const Machine& given, unsigned compute_threads)
    : machine(given), threads(compute_threads) {
  // So much for each thread and for no fewer than two, within a share of the memory.
  const auto per_thread = [&](uint64_t bytes, uint64_t share) {
    return std::min(bytes * std::max(threads, 2U), std::max(bytes, machine.memory / share));
  };
  // Each arena takes 64 MiB of address space at once.
  arenas = std::clamp<uint64_t>(machine.memory / kGiB, 2, std::max(threads / 2, 2U));
  io_threads = std::clamp(threads, 16U, 64U);
  writers = std::clamp(threads / 2, 8U, 32U);
  writers_per_shard = std::clamp(threads / 8, 1U, 4U);
  shards_at_once = std::min(threads, std::clamp(threads / 4, 2U, 8U));
  advisers = std::clamp(threads / 4, 1U, 8U);

  congested_requests = std::clamp(threads * 24, 48U, 4096U);
  background_requests = std::max(4 * congested_requests, 1024U);

  unread_piece_bytes = per_thread(24 * kMiB, 16);
  read_piece_bytes = unread_piece_bytes / 3;
  // The rest is room for the scales of a tensor, which are read only after all its codes.
  prefetch_bytes = unread_piece_bytes / 3 * 2;
  page_in_bytes = std::min(per_thread(16 * kMiB, 64), 256 * kMiB);
  backlog_bytes = per_thread(16 * kMiB, 32);
  band_bytes = per_thread(24 * kMiB, 32);
  permute_input_bytes = std::min(machine.memory / 4, 8 * kGiB);
  largest_permute_input = permute_input_bytes / std::clamp(threads, 2U, 8U);
}

Budget::Budget(const Machine& given) : Budget(given, threads_for(given)) {}

const Budget& Budget::own() {
  static const Budget budget(Machine::own());
  return budget;
}

}  // namespace graftfs
