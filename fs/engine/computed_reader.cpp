#include "fs/engine/computed_reader.h"

#include "fs/engine/chunk_work.h"

namespace graftfs {

class ComputedReader::Chunk final : public ChunkWork {
 public:
  Chunk(std::shared_ptr<ComputedReader> reader, size_t index)
      : ChunkWork(reader->shard_, index), reader_(std::move(reader)) {}

  std::optional<Pieces> recall() override {
    return gather([&](size_t slot) {
      return reader_->engine_.pieces.find(reader_->piece_key(index_, slot));
    });
  }

  void keep(const WorkResult& result, const Workers::Task& done) override {
    for (size_t slot = 0; const Piece& piece : result.pieces)
      reader_->engine_.pieces.add(reader_->piece_key(index_, slot++), piece);
    if (!result.is_fresh) return done();
    ++reader_->stats_->chunks_computed;
    reader_->stats_->bytes_computed += shard_->chunks().chunk_bytes(index_);
    reader_->write_behind(index_, result.pieces, done);
  }

 private:
  const std::shared_ptr<ComputedReader> reader_;
};

PieceMemory::Key ComputedReader::piece_key(size_t index, size_t slot) const {
  return {number_, shard_->chunks().chunk(index).first_piece + slot};
}

void ComputedReader::schedule(size_t index, Urgency urgency, Moment arrival, Scheduler::Then then) {
  engine_.scheduler.schedule(std::make_shared<Chunk>(shared_from_this(), index), urgency, arrival,
                             std::move(then));
}

void ComputedReader::restart() {
  const std::lock_guard lock(mutex_);
  wanted_.clear();
}

bool ComputedReader::mark_wanted(size_t index) {
  const std::lock_guard lock(mutex_);
  wanted_.resize(shard_->chunks().chunk_count());
  if (wanted_[index]) return false;
  return wanted_[index] = true;
}

// The callbacks below may use `this`, since the scheduler holds the chunk while it calls them.
void ComputedReader::read(const ChunkMap::Place& place, uint64_t bytes, Moment arrival,
                          std::function<void(const Piece&, const std::string&)> then) {
  const PieceMemory::Key key = piece_key(place.chunk, place.slot);
  auto give = [this, key, bytes, then = std::move(then)](const Piece& piece,
                                                         const std::string& error) {
    engine_.pieces.note_served(key, bytes);
    then(piece, error);
  };
  if (const Piece piece = engine_.pieces.find(key)) return give(piece, "");
  mark_wanted(place.chunk);
  schedule(place.chunk, Urgency::Demand, arrival,
           [this, place, give = std::move(give)](const WorkResult& result) {
             if (result.error.empty()) return give(result.pieces[place.slot], "");
             give(nullptr, shard_->chunks().describe(place.chunk, result.error));
           });
}

uint64_t ComputedReader::prefetch(ByteRange range) {
  constexpr size_t kMostChunks = 512;
  const ChunkMap& chunks = shard_->chunks();
  const ViewFile& file = chunks.file();
  const uint64_t end = std::min(file.size, end_of(range));
  uint64_t offset = range.offset;
  while (offset < end && !file.extents[file.extent_at(offset)].is_computed())
    offset = file.extents[file.extent_at(offset)].end();
  if (offset >= end) return end_of(range) - std::max(end, range.offset);
  uint64_t left = end_of(range) - offset;
  size_t index = chunks.place_of(offset).chunk;
  for (const size_t last = std::min(chunks.chunk_count(), index + kMostChunks);
       index < last && left > 0; ++index) {
    left -= std::min(left, chunks.chunk_bytes(index));
    if (mark_wanted(index) && !shard_->has(index))
      schedule(index, Urgency::Prefetch, Moment::clock::now(), nullptr);
  }
  return index == chunks.chunk_count() ? left : 0;
}

void ComputedReader::write_behind(size_t index, const Pieces& pieces, const Workers::Task& done) {
  if (shard_->entry() == nullptr) return done();
  const auto write = [self = shared_from_this(), index, pieces, done] {
    if (self->shard_->store(index, pieces)) self->engine_.janitor.watch(self->shard_);
    done();
  };
  const auto redo = [weak = weak_from_this(), index](const Workers::Task& redone) {
    const auto self = weak.lock();
    self ? self->write_again(index, redone) : redone();
  };
  if (!engine_.writes.submit(this, {shard_->chunks().chunk_bytes(index), write, redo})) done();
}

// A chunk that has to be computed again is written in any case; one still in memory is not.
void ComputedReader::write_again(size_t index, const Workers::Task& done) {
  if (shard_->has(index)) return done();
  schedule(index, Urgency::Prefetch, Moment::clock::now(),
           [this, index, done](const WorkResult& result) {
             if (result.error.empty() && !result.is_fresh)
               write_behind(index, result.pieces, [] {});
             done();
           });
}

}  // namespace graftfs
