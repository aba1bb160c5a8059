#include "fs/cache/partial_shard.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <mutex>

#include "base/error.h"
#include "base/parallel.h"
#include "fs/cache/finished_shard.h"

namespace graftfs {
namespace {

constexpr uint64_t kSumBytes = sizeof(uint64_t);

}  // namespace

uint64_t PartialShard::disk_bound(const ChunkMap& chunks) {
  const ViewFile& file = chunks.file();
  // A hole saves only whole blocks.
  const uint64_t edges = file.is_mixed() ? 8 * kKiB * file.extents.size() : 0;
  return std::min(file.size, file.cached_size() + edges) + chunks.piece_count() * kSumBytes;
}

PartialShard::PartialShard(const Path& entry, const ChunkMap& chunks, int flags)
    : chunks_(chunks), part_(entry / "part", flags), sums_(entry / "sums", flags) {}

std::shared_ptr<PartialShard> PartialShard::open(const Path& entry, const ChunkMap& chunks) {
  if (::access((entry / "part").c_str(), R_OK) != 0) return nullptr;
  try {
    return std::make_shared<PartialShard>(entry, chunks, O_RDONLY);
  } catch (const Error&) {
    return nullptr;
  }
}

std::shared_ptr<PartialShard> PartialShard::create(const Path& entry, const ChunkMap& chunks) {
  // Checksums that outlived their bytes would only promise chunks that are not there. They are not
  // erased in place, since whoever still has the finished file checks it by them.
  std::error_code missing;
  if (std::filesystem::file_size(entry / "part", missing) != chunks.file().size)
    ::unlink((entry / "sums").c_str());
  auto partial = std::make_shared<PartialShard>(entry, chunks, O_RDWR | O_CREAT);
  partial->part_.resize(chunks.file().size);
  partial->sums_.resize(chunks.piece_count() * kSumBytes);
  return partial;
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
        std::ranges::count(std::span(sums).subspan(chunk.first_piece, chunk.piece_count()), 0) == 0;
  }
  return listed;
}

Piece PartialShard::load(const ChunkMap::Chunk& chunk, size_t slot) const {
  return chunks_.load_piece(part_, sums_, chunk, slot).piece;
}

void PartialShard::store(const ChunkMap::Chunk& chunk, const std::vector<Piece>& pieces) const {
  std::vector<uint64_t> sums;
  for (size_t slot = 0; slot < pieces.size(); ++slot) {
    const uint64_t offset = chunks_.piece_range(chunk, slot).offset;
    sums.push_back(chunks_.checksum(offset, pieces[slot]->bytes()));
    part_.write(offset, pieces[slot]->bytes());
  }
  sums_.write(chunk.first_piece * kSumBytes, std::as_bytes(std::span(sums)));
}

void PartialShard::forget(const ChunkMap::Chunk& chunk) const {
  const std::vector<uint64_t> missing(chunk.piece_count());
  sums_.write(chunk.first_piece * kSumBytes, std::as_bytes(std::span(missing)));
}

std::vector<size_t> PartialShard::publish(unsigned threads) const {
  const ViewFile& file = chunks_.file();
  // The header and the padding, which have no checksums. Nobody reads those of a mixed file here.
  for (const Extent& extent : file.extents)
    if (!extent.is_computed() && !file.is_mixed())
      part_.write(extent.offset, bytes_of(read_all(*extent.data)));
  part_.resize(file.size);
  FinishedShard::seal(part_);
  std::vector<size_t> unsound;
  std::mutex mutex;
  parallel_for(chunks_.chunk_count(), threads, [&](size_t index) {
    const ChunkMap::Chunk chunk = chunks_.chunk(index);
    size_t slot = 0;
    while (slot < chunk.piece_count() && load(chunk, slot)) ++slot;
    const std::lock_guard lock(mutex);
    if (slot < chunk.piece_count()) unsound.push_back(index);
  });
  if (unsound.empty()) FinishedShard::publish(part_, part_.path().parent_path(), file.size);
  return unsound;
}

void PartialShard::discard() const {
  for (const File* file : {&sums_, &part_})
    if (is_still_linked(*file)) ::unlink(file->path().c_str());
}

}  // namespace graftfs
