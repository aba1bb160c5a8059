#include "fs/engine/chunk_work.h"

namespace graftfs {

std::optional<Pieces> ChunkWork::gather(const std::function<Piece(size_t)>& find) const {
  Pieces pieces(shard_->chunks().chunk(index_).piece_count());
  for (size_t slot = 0; slot < pieces.size(); ++slot)
    if (!(pieces[slot] = find(slot))) return std::nullopt;
  return pieces;
}

std::optional<Pieces> ChunkWork::load() {
  return gather([&](size_t slot) { return shard_->load(index_, slot); });
}

Needs ChunkWork::needs() const {
  const ChunkMap::Chunk chunk = shard_->chunks().chunk(index_);
  Needs all;
  chunk.source.job->collect(chunk.first_unit, chunk.units, all);
  return all;
}

Pieces ChunkWork::compute() {
  const ChunkMap::Chunk chunk = shard_->chunks().chunk(index_);
  const Job& job = *chunk.source.job;
  std::vector<std::shared_ptr<Buffer>> outputs;
  std::vector<Bytes> spans;
  for (size_t output = 0; output < job.outputs().size(); ++output) {
    outputs.push_back(
        std::make_shared<Buffer>(job.output_range(output, chunk.first_unit, chunk.units).length));
    spans.push_back(outputs.back()->bytes());
  }
  job.run(chunk.first_unit, chunk.units, spans);
  const std::vector<Extent>& extents = shard_->chunks().file().extents;
  return *gather([&](size_t slot) { return outputs[extents[chunk.source.extents[slot]].output]; });
}

}  // namespace graftfs
