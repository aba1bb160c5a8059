#include "fs/cache/partial_shard.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <mutex>

#include "base/error.h"
#include "base/parallel.h"
#include "fs/cache/finished_shard.h"
#include "fs/cache/records.h"

namespace graftfs {
namespace {

constexpr uint64_t kSumBytes = sizeof(uint64_t);

uint64_t read_sum(const File& sums, uint64_t offset) {
  uint64_t sum = 0;
  sums.read(offset, std::as_writable_bytes(std::span(&sum, 1)));
  return sum;
}

}  // namespace

SumsLayout::SumsLayout(const ChunkMap& chunks) : size(chunks.piece_count() * kSumBytes) {
  for (const Reduction* reduction : chunks.file().needs().reductions)
    if (reductions.emplace(reduction, size).second) size += kSumBytes + reduction->traits().size;
}

PartialShard::PartialShard(const Path& entry, const ChunkMap& chunks, int flags)
    : chunks_(chunks), part_(entry / "part", flags), sums_(entry / "sums", flags) {}

std::shared_ptr<PartialShard> PartialShard::open(const Path& entry, const ChunkMap& chunks) {
  if (::access((entry / "sums").c_str(), R_OK) != 0) return nullptr;
  try {
    return std::make_shared<PartialShard>(entry, chunks, O_RDONLY);
  } catch (const Error&) {
    return nullptr;
  }
}

std::shared_ptr<PartialShard> PartialShard::create(const Path& entry, const ChunkMap& chunks,
                                                   uint64_t sums_size) {
  auto partial = std::make_shared<PartialShard>(entry, chunks, O_RDWR | O_CREAT);
  // Checksums that outlived their bytes would only promise chunks that are not there.
  if (static_cast<uint64_t>(partial->part_.status().st_size) != chunks.file().size) {
    partial->sums_.resize(0);
    partial->part_.resize(chunks.file().size);
  }
  partial->sums_.resize(sums_size);
  return partial;
}

uint64_t PartialShard::checksum(uint64_t offset, ConstBytes bytes) const {
  return placed_checksum(chunks_.file().digest, offset, bytes);
}

std::vector<bool> PartialShard::listed_chunks() const {
  std::vector<uint64_t> sums(chunks_.piece_count());
  std::vector<bool> listed(chunks_.chunk_count());
  try {
    sums_.read(0, std::as_writable_bytes(std::span(sums)));
  } catch (const Error&) {
    return listed;
  }
  for (size_t index = 0; index < listed.size(); ++index) {
    const ChunkMap::Chunk chunk = chunks_.chunk(index);
    listed[index] =
        std::ranges::count(std::span(sums).subspan(chunk.first_piece, chunk.task.extents.size()),
                           0) == 0;
  }
  return listed;
}

Piece PartialShard::load(const ChunkMap::Chunk& chunk, size_t slot) const {
  try {
    const uint64_t sum = read_sum(sums_, (chunk.first_piece + slot) * kSumBytes);
    if (sum == 0) return nullptr;
    const ByteRange range = chunks_.piece_range(chunk, slot);
    const auto piece = std::make_shared<Buffer>(range.length);
    part_.read(range.offset, piece->bytes());
    return checksum(range.offset, piece->bytes()) == sum ? piece : nullptr;
  } catch (const Error&) {
    return nullptr;
  }
}

void PartialShard::store(const ChunkMap::Chunk& chunk, const std::vector<Piece>& pieces) const {
  std::vector<uint64_t> sums;
  for (size_t slot = 0; slot < pieces.size(); ++slot) {
    const uint64_t offset = chunks_.piece_range(chunk, slot).offset;
    sums.push_back(checksum(offset, pieces[slot]->bytes()));
    part_.write(offset, pieces[slot]->bytes());
  }
  sums_.write(chunk.first_piece * kSumBytes, std::as_bytes(std::span(sums)));
}

void PartialShard::forget(const ChunkMap::Chunk& chunk) const {
  const std::vector<uint64_t> missing(chunk.task.extents.size());
  sums_.write(chunk.first_piece * kSumBytes, std::as_bytes(std::span(missing)));
}

void PartialShard::restore_reduction(const Reduction& reduction, uint64_t place) const {
  try {
    Buffer value(reduction.traits().size);
    sums_.read(place + kSumBytes, value.bytes());
    if (read_sum(sums_, place) == placed_checksum(reduction.traits().digest, 0, value.bytes()))
      reduction.restore(value.bytes());
  } catch (const Error&) {
    // It will be computed.
  }
}

void PartialShard::store_reduction(const Reduction& reduction, uint64_t place) const {
  const uint64_t sum = placed_checksum(reduction.traits().digest, 0, reduction.value());
  sums_.write(place + kSumBytes, reduction.value());
  sums_.write(place, std::as_bytes(std::span(&sum, 1)));
}

std::vector<size_t> PartialShard::publish(unsigned threads) const {
  const ViewFile& file = chunks_.file();
  part_.write(0, bytes_of(read_all(*file.extents.front().data)));
  part_.resize(file.size);
  FinishedShard::seal(part_);
  std::vector<size_t> unsound;
  std::mutex mutex;
  parallel_for(chunks_.chunk_count(), threads, [&](size_t index) {
    const ChunkMap::Chunk chunk = chunks_.chunk(index);
    size_t slot = 0;
    while (slot < chunk.task.extents.size() && load(chunk, slot)) ++slot;
    const std::lock_guard lock(mutex);
    if (slot < chunk.task.extents.size()) unsound.push_back(index);
  });
  if (unsound.empty()) {
    FinishedShard::publish(part_, part_.path().parent_path(), file.size);
    ::unlink(sums_.path().c_str());
  }
  return unsound;
}

void PartialShard::discard() const {
  for (const File* file : {&sums_, &part_})
    if (is_still_linked(*file)) ::unlink(file->path().c_str());
}

}  // namespace graftfs
