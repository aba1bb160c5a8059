#include "fs/read/computed_reader.h"

#include <fmt/core.h>

#include <utility>

#include "fs/read/page_in.h"

namespace graftfs {

// One read, answered when its last piece arrives.
struct ComputedReader::Request {
  struct Part {
    Piece piece;
    ByteRange range;  // Within the piece.
  };

  void count_down(const ComputedReader& reader, const std::string& failure) {
    if (!failure.empty() && !failed.exchange(true)) reader.fail_read(*reply, failure);
    if (--missing > 0 || failed) return;
    std::vector<ConstBytes> spans;
    spans.reserve(parts.size());
    for (const auto& [piece, range] : parts)
      spans.push_back(piece->bytes().subspan(range.offset, range.length));
    reader.succeed(*reply, spans);
  }

  std::shared_ptr<Reply> reply;
  std::deque<Part> parts;  // A deque, since workers fill parts while more are added.
  std::atomic<size_t> missing = 1;
  std::atomic<bool> failed = false;
};

ComputedReader::ComputedReader(Setup setup)
    : FileReader(std::move(setup)),
      chunks_(cached_->chunks()),
      number_(setup_.engine.next_file_number++) {}

void ComputedReader::on_open() {
  if (!cached_->find_finished()) setup_.engine.janitor.watch(cached_);
  const std::lock_guard lock(mutex_);
  wanted_.clear();
}

void ComputedReader::read_range(uint64_t offset, uint64_t length,
                                const std::shared_ptr<Reply>& reply) {
  const auto request = std::make_shared<Request>();
  request->reply = reply;
  const uint64_t end = offset + length;
  if (offset < file().data_start) {
    const auto header = std::make_shared<Buffer>(std::min(end, file().data_start) - offset);
    file().read(offset, header->bytes());
    request->parts.push_back({header, {0, header->size()}});
    offset += header->size();
  }
  while (offset < end) {
    const ChunkMap::Place place = chunks_.place_of(offset);
    const uint64_t count = std::min(end, place.range.offset + place.range.length) - offset;
    Request::Part& part = request->parts.emplace_back(
        Request::Part{find_piece(place.chunk, place.slot), {offset - place.range.offset, count}});
    offset += count;
    if (part.piece) continue;
    ++request->missing;
    demand(place.chunk,
           [this, request, &part, slot = place.slot](const auto& pieces, const auto& error) {
             if (error.empty()) part.piece = pieces[slot];
             request->count_down(*this, error);
           });
  }
  request->count_down(*this, "");
}

Piece ComputedReader::find_piece(size_t index, size_t slot) {
  const PieceCache::Key key{number_, chunks_.chunk(index).first_piece + slot};
  Piece piece = setup_.engine.pieces.find(key);
  if (!piece && (piece = cached_->load(index, slot))) setup_.engine.pieces.insert(key, piece);
  return piece;
}

void ComputedReader::demand(size_t index, Waiter waiter) {
  std::unique_lock lock(mutex_);
  wanted_.resize(chunks_.chunk_count());
  wanted_[index] = true;
  Flight& flight = flights_[index];
  if (!flight.pieces.empty()) {
    const std::vector<Piece> pieces = flight.pieces;
    lock.unlock();
    return waiter(pieces, "");
  }
  flight.waiters.push_back(std::move(waiter));
  // A chunk in the prefetch queue is queued again; whichever turn comes first computes it.
  if (std::exchange(flight.demanded, true) || flight.started) return;
  lock.unlock();
  enqueue(index, Urgency::Demand);
}

uint64_t ComputedReader::prefetch(uint64_t offset, uint64_t length) {
  constexpr size_t kMostChunks = 512;
  if (offset >= file().size) return length;
  std::vector<size_t> fresh;
  size_t index = chunks_.place_of(std::max(offset, file().data_start)).chunk;
  const size_t last = std::min(chunks_.chunk_count(), index + kMostChunks);
  {
    const std::lock_guard lock(mutex_);
    wanted_.resize(chunks_.chunk_count());
    for (; index < last && length > 0; ++index) {
      length -= std::min(length, chunks_.chunk_bytes(index));
      if (wanted_[index]) continue;
      wanted_[index] = true;
      if (!cached_->has(index) && flights_.try_emplace(index).second) fresh.push_back(index);
    }
  }
  for (const size_t chunk : fresh) {
    setup_.engine.input.submit(Urgency::Prefetch, [chunk, shard = cached_] {
      page_in(shard->chunks().needs(chunk).spans);
    });
    enqueue(chunk, Urgency::Prefetch);
  }
  return index == chunks_.chunk_count() ? length : 0;
}

void ComputedReader::enqueue(size_t index, Urgency urgency) {
  setup_.engine.compute.submit(urgency,
                               [=, this, self = shared_from_this()] { start(index, urgency); });
}

void ComputedReader::start(size_t index, Urgency urgency) {
  {
    const std::lock_guard lock(mutex_);
    const auto flight = flights_.find(index);
    if (flight == flights_.end() || flight->second.started) return;
  }
  const auto go_on = [=, this, self = shared_from_this()](const std::string& error) {
    {
      const std::lock_guard lock(mutex_);
      const auto flight = flights_.find(index);
      if (flight == flights_.end() || std::exchange(flight->second.started, true)) return;
    }
    error.empty() ? compute(index) : land(index, {}, chunks_.describe(index, error), false);
  };
  setup_.engine.reductions.after(chunks_.needs(index).reductions, cached_, urgency, go_on);
}

void ComputedReader::compute(size_t index) {
  std::vector<Piece> pieces;
  bool is_new = false;
  try {
    // An earlier flight, or another process, may have delivered it meanwhile.
    for (size_t slot = 0; !is_new && slot < chunks_.chunk(index).task.extents.size(); ++slot)
      is_new = !pieces.emplace_back(find_piece(index, slot));
    if (is_new) pieces = chunks_.compute(index);
  } catch (const std::exception& error) {
    return land(index, {}, error.what(), false);
  }
  land(index, pieces, "", is_new);
}

void ComputedReader::land(size_t index, const std::vector<Piece>& pieces, const std::string& error,
                          bool is_new) {
  if (is_new) {
    ++setup_.stats->chunks_computed;
    setup_.stats->bytes_computed += chunks_.chunk_bytes(index);
    for (size_t slot = 0; slot < pieces.size(); ++slot)
      setup_.engine.pieces.insert({number_, chunks_.chunk(index).first_piece + slot}, pieces[slot]);
  }
  std::vector<Waiter> waiters;
  {
    const std::lock_guard lock(mutex_);
    Flight& flight = flights_.at(index);
    waiters = std::move(flight.waiters);
    flight.pieces = pieces;
    if (!is_new) flights_.erase(index);
  }
  // Readers first: the cache's disk is not on their path.
  for (const Waiter& waiter : waiters) waiter(pieces, error);
  if (!is_new) return;
  writes_.submit(chunks_.chunk_bytes(index), [this, index, pieces] {
    if (cached_->store(index, pieces)) setup_.engine.janitor.watch(cached_);
    const std::lock_guard lock(mutex_);
    flights_.erase(index);
  });
}

}  // namespace graftfs
