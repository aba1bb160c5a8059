#include "fs/batch/verify.h"

#include <algorithm>
#include <functional>
#include <optional>
#include <utility>

#include "base/error.h"
#include "base/parallel.h"
#include "base/progress.h"
#include "codec/arithmetic.h"
#include "codec/ggml.h"
#include "fs/cache/cached_shard.h"
#include "fs/cache/finished_shard.h"
#include "overlay/container/view_file.h"
#include "overlay/format/torch_archive.h"

namespace graftfs {
namespace {

constexpr uint64_t kScanBatchBytes = 32 * kMiB;

struct ScanBlock {
  uint64_t offset;
  Buffer bytes;
  std::string_view tensor;
};

// The step is a whole number of elements of any dtype, and no less than the data computes at once.
uint64_t scan_step(const Data& data) {
  constexpr uint64_t kCommonMultiple = 24;
  uint64_t step = std::max(2 * kMiB, data.traits().grain);
  if (const auto* output = dynamic_cast<const JobData*>(&data))
    step = std::max(step, output->job().outputs()[output->output()].unit_bytes);
  return round_up(step, kCommonMultiple);
}

// Calls `visit(offset, bytes)` for all of `file` in order, computing afresh on `threads` threads
// within a fixed memory budget. No block spans two tensors or cuts an element.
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

// Compares what the cache would serve for a file with bytes computed afresh.
class CacheAudit {
 public:
  // Only a finished file can hold wrong bytes: a partial one is checked on every read.
  CacheAudit(Cache& cache, const ViewFilePtr& file)
      : file_(file),
        shard_(file->is_composed() ? CachedShard(cache, file).find_finished() : nullptr) {}

  // False if the cache holds other bytes here. The damaged entry is then dropped.
  bool agrees(uint64_t offset, ConstBytes fresh) {
    if (!shard_ || (file_->is_mixed() && !file_->extents[file_->extent_at(offset)].is_computed()))
      return true;
    Buffer held(fresh.size());
    if (shard_->read(offset, held.bytes()) && text_of(held.bytes()) == text_of(fresh)) return true;
    std::exchange(shard_, nullptr)->drop();
    return false;
  }

 private:
  ViewFilePtr file_;
  std::shared_ptr<const FinishedShard> shard_;
};

// Each scan has a memory budget of its own.
constexpr unsigned kMaxScansAtOnce = 4;

// The first element that is not finite, in a tensor's bytes from `offset` on.
std::optional<uint64_t> first_not_finite(Dtype dtype, uint64_t offset, ConstBytes bytes) {
  if (is_block_type(dtype)) {
    const auto block = find_bad_scale(dtype, offset, bytes);
    return block ? std::optional(*block * dtype_block(dtype)) : std::nullopt;
  }
  if (all_finite(dtype, bytes)) return std::nullopt;
  const size_t width = dtype_width(dtype);
  uint64_t low = 0, high = bytes.size() / width;
  while (high - low > 1) {
    const uint64_t middle = low + (high - low) / 2;
    (all_finite(dtype, bytes.subspan(low * width, (middle - low) * width)) ? low : high) = middle;
  }
  return offset / width + low;
}

Shape coordinates_of(uint64_t element, Shape shape) {
  for (size_t axis = shape.size(); axis-- > 0;) {
    const uint64_t length = shape[axis];
    shape[axis] = element % length;
    element /= length;
  }
  return shape;
}

class FileVerifier {
 public:
  FileVerifier(const ViewFilePtr& file, std::string path, Cache& cache, Progress& progress,
               bool with_hash)
      : file_(file), path_(std::move(path)), audit_(cache, file), progress_(progress) {
    if (with_hash) hasher_.emplace();
  }

  std::vector<Fault> run(unsigned threads) {
    try {
      scan_file(file_, threads, [&](uint64_t offset, ConstBytes bytes) { visit(offset, bytes); });
    } catch (const Error& error) {
      const size_t known = faults_.size();
      scan_rest_by_tensor(threads);
      if (faults_.size() == known) faults_.push_back({Fault::Kind::Read, path_, {}, error.what()});
    }
    progress_.advance(file_->size - done_);
    return std::move(faults_);
  }

  std::optional<Digest> sha256() {
    return hasher_ ? std::optional(hasher_->finish()) : std::nullopt;
  }

 private:
  void visit(uint64_t offset, ConstBytes bytes) {
    if (hasher_) hasher_->update(bytes);
    const PlacedTensor* entry = file_->tensor_at(offset);
    if (!cache_differs_ && !audit_.agrees(offset, bytes)) {
      cache_differs_ = true;
      faults_.push_back(
          {Fault::Kind::Cache, path_, entry != nullptr ? entry->name() : "",
           "the cached bytes differ from what the sources give; the cached copy has been "
           "dropped, so mount the view again"});
    }
    if (entry != nullptr) check_values(*entry, offset, bytes);
    if (offset + bytes.size() > done_) {
      progress_.advance(offset + bytes.size() - done_);
      done_ = offset + bytes.size();
    }
  }

  void check_values(const PlacedTensor& entry, uint64_t offset, ConstBytes bytes) {
    const Tensor& tensor = entry.tensor();
    if (&entry == last_not_finite_) return;
    const auto element = first_not_finite(tensor.dtype(), offset - entry.offset, bytes);
    if (!element) return;
    last_not_finite_ = &entry;
    faults_.push_back(
        {Fault::Kind::Value, path_, entry.name(),
         "NaN or infinity, first at " + shape_text(coordinates_of(*element, tensor.shape()))});
  }

  // A scan ends at its first error, and the tensors after it may have faults of their own.
  void scan_rest_by_tensor(unsigned threads) {
    const Job* failed = nullptr;
    for (const PlacedTensor& entry : file_->tensors) {
      const auto* output = dynamic_cast<const JobData*>(entry.tensor().data().get());
      const Job* job = output != nullptr ? &output->job() : nullptr;
      if (entry.end() <= done_ || (job != nullptr && job == failed)) continue;
      try {
        scan_file(tensor_file(file_->path, packed_contents({}, *entry.named)), threads,
                  [&](uint64_t offset, ConstBytes bytes) { visit(entry.offset + offset, bytes); });
      } catch (const Error& error) {
        failed = job;
        faults_.push_back({Fault::Kind::Read, path_, entry.name(), error.what()});
      }
    }
  }

  ViewFilePtr file_;
  std::string path_;
  CacheAudit audit_;
  Progress& progress_;
  std::optional<Hasher> hasher_;
  uint64_t done_ = 0;
  const PlacedTensor* last_not_finite_ = nullptr;
  bool cache_differs_ = false;
  std::vector<Fault> faults_;
};

struct FileToVerify {
  ViewFilePtr file;
  std::string path;
  std::vector<Fault> faults = {};
  std::optional<Digest> sha256 = {};
};

}  // namespace

Verdict verify_plan(const Plan& plan, Cache& cache, unsigned threads, bool with_hashes) {
  Verdict verdict;
  std::vector<FileToVerify> files;
  const Plan once = without_repeats(plan);
  for (const View& view : once.views) {
    for (const ViewFilePtr& file : view.files) {
      files.push_back({file, view.path_of(*file)});
      verdict.tensors += file->tensors.size();
      verdict.bytes += file->size;
    }
  }
  verdict.files = files.size();

  for (const SourceUse& use : source_uses(all_files(plan))) {
    std::optional<std::string> damage;
    try {
      damage = find_zip_damage(use, threads);
    } catch (const Error& error) {
      damage = error.what();
    }
    if (damage) verdict.faults.push_back({Fault::Kind::Read, use.file->facts().label, {}, *damage});
  }

  Progress progress("verifying", verdict.bytes);
  const auto verify = [&](FileToVerify& item, unsigned own_threads) {
    FileVerifier verifier(item.file, item.path, cache, progress, with_hashes);
    item.faults = verifier.run(own_threads);
    item.sha256 = verifier.sha256();
  };
  // Copied files run one to a thread, since a hash cannot be split. Computed files use all threads.
  parallel_for(files.size(), std::min(threads, kMaxScansAtOnce), [&](size_t i) {
    if (!files[i].file->computed()) verify(files[i], 1);
  });
  for (FileToVerify& item : files) {
    if (item.file->computed()) verify(item, threads);
    std::ranges::move(item.faults, std::back_inserter(verdict.faults));
    if (item.sha256) verdict.hashes.emplace(item.file.get(), *item.sha256);
  }
  return verdict;
}

}  // namespace graftfs
