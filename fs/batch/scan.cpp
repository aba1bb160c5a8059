#include "fs/batch/scan.h"

#include <utility>

#include "base/error.h"
#include "base/parallel.h"
#include "fs/cache/cached_shard.h"

namespace graftfs {
namespace {

constexpr uint64_t kScanBatchBytes = 32 * kMiB;

struct ScanBlock {
  uint64_t offset;
  Buffer bytes;
  std::string_view tensor;
};

// A whole number of elements of any dtype, and no less than the data can compute at once.
uint64_t scan_step(const Data& data) {
  constexpr uint64_t kCommonMultiple = 24;
  uint64_t step = std::max(2 * kMiB, data.traits().grain);
  if (const auto* output = dynamic_cast<const JobData*>(&data))
    step = std::max(step, output->job().outputs()[output->output()].unit_bytes);
  return round_up(step, kCommonMultiple);
}

}  // namespace

void scan_file(const ViewFilePtr& file, unsigned threads,
               const std::function<void(uint64_t offset, ConstBytes bytes)>& visit) {
  std::vector<ScanBlock> batch;
  const auto flush = [&] {
    parallel_for(batch.size(), threads, [&](size_t i) {
      try {
        file->read(batch[i].offset, batch[i].bytes.bytes());
      } catch (const Error& error) {
        if (batch[i].tensor.empty()) throw;
        fail("tensor '{}': {}", batch[i].tensor, error.what());
      }
    });
    for (const ScanBlock& block : batch) visit(block.offset, block.bytes.bytes());
    batch.clear();
  };
  uint64_t offset = 0;
  const auto add = [&](uint64_t length, uint64_t step, std::string_view tensor) {
    for (const uint64_t end = offset + length; offset < end;) {
      batch.push_back({offset, Buffer(std::min(step, end - offset)), tensor});
      offset += batch.back().bytes.size();
      if (offset - batch.front().offset >= kScanBatchBytes) flush();
    }
  };
  for (const PlacedTensor& entry : file->tensors) {
    add(entry.offset - offset, 2 * kMiB, {});
    add(entry.end() - offset, scan_step(*entry.tensor().data()), entry.name());
  }
  add(file->size - offset, 2 * kMiB, {});
  flush();
}

// Only a finished file can hold wrong bytes: a partial one is checked on every read.
CacheAudit::CacheAudit(Cache& cache, const ViewFilePtr& file)
    : file_(file),
      shard_(file->is_composed() ? CachedShard(cache, file).find_finished() : nullptr) {}

bool CacheAudit::agrees(uint64_t offset, ConstBytes fresh) {
  if (!shard_ || (file_->is_mixed() && !file_->extents[file_->extent_at(offset)].is_computed()))
    return true;
  Buffer held(fresh.size());
  if (shard_->read(offset, held.bytes()) && text_of(held.bytes()) == text_of(fresh)) return true;
  std::exchange(shard_, nullptr)->drop();
  return false;
}

}  // namespace graftfs
