#include "fs/cache/chunk_map.h"

#include <algorithm>

#include "base/error.h"

namespace graftfs {

ChunkMap::ChunkMap(ViewFilePtr file) : file_(std::move(file)), starts_{{0, 0}} {
  starts_.reserve(file_->tasks.size() + 1);
  for (const Task& task : file_->tasks) {
    const uint64_t chunks = ceil_div(task.job->spec().units, task.job->chunk_units());
    const Start last = starts_.back();
    starts_.push_back({last.chunk + chunks, last.piece + chunks * task.extents.size()});
  }
}

ChunkMap::Chunk ChunkMap::chunk(size_t index) const {
  const auto start = std::ranges::upper_bound(starts_, index, {}, &Start::chunk) - 1;
  const Task& task = file_->tasks[start - starts_.begin()];
  const uint64_t number = index - start->chunk, size = task.job->chunk_units();
  return {task, number * size, std::min(size, task.job->spec().units - number * size),
          start->piece + number * task.extents.size()};
}

ByteRange ChunkMap::piece_range(const Chunk& chunk, size_t slot) const {
  const Extent& extent = file_->extents[chunk.task.extents[slot]];
  const ByteRange range =
      chunk.task.job->output_range(extent.output, chunk.first_unit, chunk.units);
  return {extent.offset + range.offset, range.length};
}

uint64_t ChunkMap::chunk_bytes(size_t index) const {
  const Chunk found = chunk(index);
  uint64_t bytes = 0;
  for (size_t slot = 0; slot < found.task.extents.size(); ++slot)
    bytes += piece_range(found, slot).length;
  return bytes;
}

ChunkMap::Place ChunkMap::place_of(uint64_t offset) const {
  const size_t extent_index = file_->extent_at(offset);
  const Extent& extent = file_->extents[extent_index];
  const Task& task = file_->tasks[extent.task];
  const uint64_t unit =
      (offset - extent.offset) / task.job->spec().outputs[extent.output].unit_bytes;
  const size_t index = starts_[extent.task].chunk + unit / task.job->chunk_units();
  const size_t slot = std::ranges::lower_bound(task.extents, extent_index) - task.extents.begin();
  return {index, slot, piece_range(chunk(index), slot)};
}

Needs ChunkMap::needs(size_t index) const {
  const Chunk found = chunk(index);
  Needs all;
  found.task.job->collect(found.first_unit, found.units, all);
  return all;
}

std::vector<Piece> ChunkMap::compute(size_t index) const {
  const Chunk found = chunk(index);
  const Job& job = *found.task.job;
  std::vector<std::shared_ptr<Buffer>> outputs;
  std::vector<Bytes> spans;
  for (size_t output = 0; output < job.spec().outputs.size(); ++output) {
    outputs.push_back(
        std::make_shared<Buffer>(job.output_range(output, found.first_unit, found.units).length));
    spans.push_back(outputs.back()->bytes());
  }
  try {
    job.run(found.first_unit, found.units, spans);
  } catch (const Error& error) {
    throw Error(describe(index, error.what()));
  }
  std::vector<Piece> pieces;
  pieces.reserve(found.task.extents.size());
  for (const uint32_t extent : found.task.extents)
    pieces.push_back(outputs[file_->extents[extent].output]);
  return pieces;
}

std::string ChunkMap::describe(size_t index, std::string_view error) const {
  const Extent& first = file_->extents[chunk(index).task.extents.front()];
  return fmt::format("{}: tensor '{}': {}", file_->path, file_->tensor_at(first.offset), error);
}

}  // namespace graftfs
