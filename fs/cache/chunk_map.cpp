#include "fs/cache/chunk_map.h"

#include <algorithm>

#include "fs/cache/records.h"

namespace graftfs {

ChunkMap::ChunkMap(ViewFilePtr file) : file_(std::move(file)), starts_{{0, 0}} {
  starts_.reserve(file_->jobs.size() + 1);
  for (const FileJob& source : file_->jobs) {
    const uint64_t chunks = ceil_div(source.job->units(), source.job->chunk_units());
    const Start last = starts_.back();
    starts_.push_back({last.chunk + chunks, last.piece + chunks * source.extents.size()});
  }
}

ChunkMap::Chunk ChunkMap::chunk(size_t index) const {
  const auto start = std::ranges::upper_bound(starts_, index, {}, &Start::chunk) - 1;
  const FileJob& source = file_->jobs[start - starts_.begin()];
  const uint64_t number = index - start->chunk, size = source.job->chunk_units();
  return {source, number * size, std::min(size, source.job->units() - number * size),
          start->piece + number * source.extents.size()};
}

ByteRange ChunkMap::piece_range(const Chunk& chunk, size_t slot) const {
  const Extent& extent = file_->extents[chunk.source.extents[slot]];
  const ByteRange range =
      chunk.source.job->output_range(extent.output, chunk.first_unit, chunk.units);
  return {extent.offset + range.offset, range.length};
}

uint64_t ChunkMap::chunk_bytes(size_t index) const {
  const Chunk found = chunk(index);
  uint64_t bytes = 0;
  for (size_t slot = 0; slot < found.piece_count(); ++slot)
    bytes += piece_range(found, slot).length;
  return bytes;
}

ChunkMap::Place ChunkMap::place_of(uint64_t offset) const {
  const size_t extent_index = file_->extent_at(offset);
  const Extent& extent = file_->extents[extent_index];
  const FileJob& source = file_->jobs[extent.job];
  const uint64_t unit = (offset - extent.offset) / source.job->outputs()[extent.output].unit_bytes;
  const size_t index = starts_[extent.job].chunk + unit / source.job->chunk_units();
  const size_t slot =
      std::ranges::lower_bound(source.extents, extent_index) - source.extents.begin();
  return {index, slot, piece_range(chunk(index), slot)};
}

uint64_t ChunkMap::checksum(uint64_t offset, ConstBytes bytes) const {
  return placed_checksum(file_->digest, offset, bytes);
}

ChunkMap::Loaded ChunkMap::load_piece(const File& data, const File& sums, const Chunk& chunk,
                                      size_t slot) const try {
  uint64_t sum = 0;
  sums.read((chunk.first_piece + slot) * sizeof sum, std::as_writable_bytes(std::span(&sum, 1)));
  if (sum == 0) return {};
  const ByteRange range = piece_range(chunk, slot);
  const auto piece = std::make_shared<Buffer>(range.length);
  data.read(range.offset, piece->bytes());
  return checksum(range.offset, piece->bytes()) == sum ? Loaded{piece} : Loaded{nullptr, true};
} catch (const Error&) {
  return {};
}

std::string ChunkMap::describe(size_t index, std::string_view error) const {
  const Extent& first = file_->extents[chunk(index).source.extents.front()];
  return fmt::format("{}: tensor '{}': {}", file_->path, file_->tensor_at(first.offset)->name(),
                     error);
}

}  // namespace graftfs
