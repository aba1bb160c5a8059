#pragma once

#include <string>
#include <vector>

#include "overlay/tensor/job.h"
#include "overlay/tensor/tensor.h"

namespace graftfs {

// A run of a file's bytes: inline, copied, or one output of a task.
struct Extent {
  static constexpr uint32_t kNoTask = UINT32_MAX;

  uint64_t offset;
  DataPtr data;
  uint32_t task = kNoTask;
  uint32_t output = 0;
};

// A job, and the extents of the file that its outputs fill.
struct Task {
  std::shared_ptr<const Job> job;
  std::vector<uint32_t> extents;
};

// A file of a view. Every byte after the header comes from tasks, or none does.
struct ViewFile {
  std::string path;  // Relative to the view.
  uint64_t size = 0;
  mode_t mode = 0444;
  Digest digest{};              // Equal digests mean equal bytes.
  std::vector<Extent> extents;  // In order, without gaps; none is empty.
  std::vector<Task> tasks;
  // The tensors it holds, in the order of their bytes, which fill the file from `data_start`.
  std::vector<NamedTensor> tensors;
  uint64_t data_start = 0;

  bool computed() const { return !tasks.empty(); }
  // Whether graftfs puts it together from a header and tensors.
  bool is_composed() const { return extents.size() > 1; }
  // The source that this file shows byte for byte, if any.
  const SourceFile* whole_source() const;
  // Set if a range, which is not empty, is one run of one source.
  std::optional<SourceSpan> as_span(uint64_t offset, uint64_t length) const;
  // For a whole shard of a local source, its canonical path.
  std::optional<Path> link_target() const;
  // The index of the extent that holds `offset`.
  size_t extent_at(uint64_t offset) const;
  // The tensor that holds `offset`, for messages.
  std::string_view tensor_at(uint64_t offset) const;
  // Reads through the extents on this thread, without any cache.
  void read(uint64_t offset, Bytes out) const;
  void collect(uint64_t offset, uint64_t length, Needs& needs) const;
  // Everything that reading the whole file depends on.
  Needs needs() const;
  // The distinct files among those.
  std::vector<const SourceFile*> sources() const;
};

using ViewFilePtr = std::shared_ptr<const ViewFile>;

ViewFilePtr plain_file(std::string path, DataPtr content);
// A source shard byte for byte. `tensors` are all of its own, in the order of their bytes.
ViewFilePtr whole_shard_file(std::string path, const Shard& shard,
                             std::vector<NamedTensor> tensors);
// `header`, then the tensors in order. If any is computed, all come from tasks.
ViewFilePtr tensor_file(std::string path, std::string header, std::vector<NamedTensor> tensors);
// Throws for a dtype that numpy lacks.
ViewFilePtr npy_file(std::string path, const NamedTensor& named);

}  // namespace graftfs
