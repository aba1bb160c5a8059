#pragma once

#include <string>
#include <vector>

#include "overlay/container/tensor_pool.h"
#include "overlay/tensor/job.h"

namespace graftfs {

// Pages and disk blocks can be shared only where a copy has its source's offset modulo this.
inline constexpr uint64_t kPageBytes = 4096;

// A run of a file's bytes: either one output of a job, or a copy of sources and constants.
struct Extent {
  static constexpr uint32_t kNoJob = UINT32_MAX;

  uint64_t offset;
  DataPtr data;
  uint32_t job = kNoJob;  // An index into ViewFile::jobs.
  uint32_t output = 0;

  bool is_computed() const { return job != kNoJob; }
  uint64_t end() const { return offset + data->size(); }
};

// A job, and the extents of the file that its outputs fill.
struct FileJob {
  const Job* job;  // The extents' data keep it alive.
  std::vector<uint32_t> extents;
};

// Bytes of a file, from `offset` on, that are one run of one source.
struct SourceRun {
  uint64_t offset;
  SourceSpan span;
};

// A file of a view. Code that reads, caches or exports it never needs to know its container.
struct ViewFile {
  std::string path;  // Relative to the view.
  uint64_t size = 0;
  mode_t mode = 0444;
  Digest digest{};              // Equal digests mean equal bytes.
  std::vector<Extent> extents;  // In order, without gaps; none is empty.
  std::vector<FileJob> jobs;
  PlacedTensors tensors;
  uint64_t data_start = 0;  // Where the header ends.
  // In a computed file, the size of the tensors that are read from their sources and never cached.
  uint64_t copied_bytes = 0;

  bool computed() const { return !jobs.empty(); }

  // Whether the cache lacks some of its bytes even when it is finished.
  bool is_mixed() const { return copied_bytes > 0; }
  uint64_t cached_size() const { return size - copied_bytes; }

  // Small files are configs, tokenizers and the like. Sharing one with a reader gains nothing.
  bool is_small() const { return tensors.empty() && size <= 64 * kMiB; }

  // Whether graftfs puts it together from a header and tensors.
  bool is_composed() const { return extents.size() > 1; }

  // Whether a reader could not tell them apart.
  bool is_same_as(const ViewFile& other) const {
    return path == other.path && size == other.size && mode == other.mode && digest == other.digest;
  }

  // Returns the source that this file shows byte for byte, or null.
  const SourceFile* whole_source() const;

  // Returns the source's canonical path if this file is a whole shard of a local source.
  std::optional<Path> link_target() const;

  // Returns the index of the extent that holds `offset`.
  size_t extent_at(uint64_t offset) const;

  // Returns the tensor that holds `offset`, or null.
  const PlacedTensor* tensor_at(uint64_t offset) const;

  // Returns the parts of a range that no job fills.
  Ranges copied_ranges(ByteRange range) const;

  // Returns the longest runs in a range that are contiguous in a source too.
  std::vector<SourceRun> source_runs(ByteRange range) const;

  // Reads through the extents on this thread, without any cache.
  void read(uint64_t offset, Bytes out) const;

  // Returns the source spans that the copied parts of a range are read from.
  std::vector<SourceSpan> copied_spans(ByteRange range) const;

  // Returns everything that reading the whole file depends on.
  Needs needs() const;

  std::vector<const SourceFile*> sources() const { return distinct_files(needs().spans); }
};

using ViewFilePtr = std::shared_ptr<const ViewFile>;

// What a container puts in one file. Whatever the header and the tensors leave free is zeros.
struct FileContents {
  DataPtr header;
  PlacedTensors tensors;
  uint64_t least_size = 0;
  // If any tensor is computed, the copied ones are cached too. That takes more space, but the
  // kernel can then read the finished file directly.
  bool caches_copies = false;
};

// Places one tensor directly after `header`.
FileContents packed_contents(std::string header, NamedTensor tensor);

ViewFilePtr plain_file(std::string path, DataPtr content);

// Shows a source shard byte for byte. `tensors` must list all of the shard's tensors.
ViewFilePtr whole_shard_file(std::string path, const Shard& shard, PlacedTensors tensors);
ViewFilePtr tensor_file(std::string path, FileContents contents);

}  // namespace graftfs
