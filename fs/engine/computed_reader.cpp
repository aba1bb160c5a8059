#include "fs/engine/computed_reader.h"

#include <algorithm>
#include <utility>

namespace graftfs {
namespace {

// All of a chunk's pieces, or none.
std::vector<Piece> gather_pieces(const ChunkMap::Chunk& chunk,
                                 const std::function<Piece(size_t slot)>& find) {
  std::vector<Piece> pieces;
  for (size_t slot = 0; slot < chunk.task.extents.size(); ++slot)
    if (!pieces.emplace_back(find(slot))) return {};
  return pieces;
}

}  // namespace

// One read, answered when its last piece arrives.
struct ComputedReader::Request {
  struct Part {
    Piece piece;
    ByteRange range;  // Within the piece.
  };

  void count_down(ComputedReader& reader, const std::string& failure) {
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
  const std::lock_guard lock(mutex_);
  wanted_.clear();
}

void ComputedReader::on_unfinished(bool /*wants_backing*/, const Workers::Task& then) {
  setup_.engine.janitor.watch(cached_);
  then();
}

Engine::PieceKey ComputedReader::piece_key(size_t index, size_t slot) const {
  return {number_, chunks_.chunk(index).first_piece + slot};
}

void ComputedReader::read_range(const Read& read) {
  const auto request = std::make_shared<Request>();
  request->reply = read.reply;
  uint64_t offset = read.offset;
  const uint64_t end = offset + read.length;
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
        Request::Part{setup_.engine.pieces.find(piece_key(place.chunk, place.slot)),
                      {offset - place.range.offset, count}});
    offset += count;
    if (part.piece) continue;
    ++request->missing;
    demand(place.chunk, {read.arrival, [this, request, &part, slot = place.slot](
                                           const auto& pieces, const auto& error) {
                           if (error.empty()) part.piece = pieces[slot];
                           request->count_down(*this, error);
                         }});
  }
  request->count_down(*this, "");
}

std::optional<ComputedReader::Attempt> ComputedReader::add_flight(size_t index, Urgency urgency,
                                                                  Moment arrival) {
  const Attempt first{index, ++last_flight_, Stage::LookingUp, urgency, arrival};
  return flights_.try_emplace(index, Flight{first}).second ? std::optional(first) : std::nullopt;
}

// Null if the attempt is void.
ComputedReader::Flight* ComputedReader::flight_of(const Attempt& attempt) {
  const auto found = flights_.find(attempt.index);
  if (found == flights_.end()) return nullptr;
  const Attempt& latest = found->second.latest;
  return latest.flight == attempt.flight && latest.stage == attempt.stage ? &found->second
                                                                          : nullptr;
}

void ComputedReader::demand(size_t index, Waiter waiter) {
  std::unique_lock lock(mutex_);
  wanted_.resize(chunks_.chunk_count());
  wanted_[index] = true;
  std::optional<Attempt> attempt = add_flight(index, Urgency::Demand, waiter.arrival);
  Flight& flight = flights_.at(index);
  if (flight.latest.stage == Stage::Storing) {
    const std::vector<Piece> pieces = flight.pieces;
    lock.unlock();
    return waiter.answer(pieces, "");
  }
  if (flight.latest.urgency == Urgency::Prefetch && flight.latest.stage != Stage::Computing) {
    flight.latest.urgency = Urgency::Demand;
    flight.latest.arrival = waiter.arrival;
    attempt = flight.latest;
  }
  flight.waiters.push_back(std::move(waiter));
  lock.unlock();
  if (attempt) begin(*attempt);
}

uint64_t ComputedReader::prefetch(uint64_t offset, uint64_t length) {
  constexpr size_t kMostChunks = 512;
  if (offset >= file().size) return length;
  std::vector<Attempt> fresh;
  size_t index = chunks_.place_of(std::max(offset, file().data_start)).chunk;
  const size_t last = std::min(chunks_.chunk_count(), index + kMostChunks);
  {
    const std::lock_guard lock(mutex_);
    wanted_.resize(chunks_.chunk_count());
    for (; index < last && length > 0; ++index) {
      length -= std::min(length, chunks_.chunk_bytes(index));
      if (wanted_[index]) continue;
      wanted_[index] = true;
      if (cached_->has(index)) continue;
      if (const auto attempt = add_flight(index, Urgency::Prefetch, Moment::clock::now()))
        fresh.push_back(*attempt);
    }
  }
  for (const Attempt& attempt : fresh) begin(attempt);
  return index == chunks_.chunk_count() ? length : 0;
}

void ComputedReader::store_again(size_t index) {
  std::unique_lock lock(mutex_);
  if (cached_->has(index)) return;
  const auto attempt = add_flight(index, Urgency::Prefetch, Moment::clock::now());
  flights_.at(index).must_store = true;
  lock.unlock();
  if (attempt) begin(*attempt);
}

// Every stage starts here or on a queue that reports what it throws, so no waiter is forgotten.
void ComputedReader::begin(const Attempt& attempt) try {
  if (attempt.stage == Stage::LookingUp) return look_up(attempt);
  if (attempt.stage == Stage::LoadingSources) return load_inputs(attempt);
  if (attempt.stage == Stage::Computing) return compute(attempt);
  setup_.engine.compute.submit(attempt.urgency,
                               [this, attempt, self = shared_from_this()] { reduce(attempt); });
} catch (const std::exception& error) {
  give_up(attempt, error.what());
}

void ComputedReader::advance(const Attempt& attempt, Stage next) {
  std::unique_lock lock(mutex_);
  Flight* flight = flight_of(attempt);
  if (flight == nullptr) return;
  flight->latest.stage = next;
  const Attempt following = flight->latest;
  lock.unlock();
  begin(following);
}

// An earlier flight, or another process, may have delivered the chunk meanwhile.
void ComputedReader::look_up(const Attempt& attempt) {
  const size_t index = attempt.index;
  const auto pieces =
      std::make_shared<std::vector<Piece>>(gather_pieces(chunks_.chunk(index), [&](size_t slot) {
        return setup_.engine.pieces.find(piece_key(index, slot));
      }));
  if (!pieces->empty()) return deliver(attempt, *pieces);
  if (cached_->entry() == nullptr) return advance(attempt, Stage::LoadingSources);
  const auto self = shared_from_this();
  setup_.engine.cache_reads.run(
      attempt.urgency,
      [this, self, index, pieces] {
        *pieces = gather_pieces(chunks_.chunk(index),
                                [&](size_t slot) { return cached_->load(index, slot); });
        if (!pieces->empty()) return;
        for (const Reduction* reduction : chunks_.needs(index).reductions)
          if (!reduction->ready()) cached_->restore_reduction(*reduction);
        for (const Reduction* inner : with_unready_reductions(chunks_.needs(index)).reductions)
          cached_->restore_reduction(*inner);
      },
      [this, self, attempt, pieces](const std::string& error) {
        error.empty() && !pieces->empty() ? deliver(attempt, *pieces)
                                          : advance(attempt, Stage::LoadingSources);
      });
}

void ComputedReader::load_inputs(const Attempt& attempt) {
  load_sources(
      [this, index = attempt.index] { return with_unready_reductions(chunks_.needs(index)).spans; },
      attempt.urgency, attempt.arrival,
      [this, attempt, self = shared_from_this()](const std::string& error) {
        error.empty() ? advance(attempt, Stage::Reducing)
                      : give_up(attempt, chunks_.describe(attempt.index, error));
      });
}

void ComputedReader::reduce(const Attempt& attempt) try {
  if (const std::lock_guard lock(mutex_); flight_of(attempt) == nullptr) return;
  const auto self = shared_from_this();
  setup_.engine.reductions.after(
      with_unready_reductions(chunks_.needs(attempt.index)).reductions, attempt.urgency,
      [this, self](const Reduction& reduction) {
        if (cached_->entry() == nullptr) return;
        setup_.engine.writes.submit(
            this, {0, [this, self, &reduction] { cached_->store_reduction(reduction); }, nullptr});
      },
      [this, self, attempt](const std::string& error) {
        error.empty() ? advance(attempt, Stage::Computing)
                      : give_up(attempt, chunks_.describe(attempt.index, error));
      });
} catch (const std::exception& error) {
  give_up(attempt, chunks_.describe(attempt.index, error.what()));
}

void ComputedReader::compute(const Attempt& attempt) {
  const std::vector<Piece> pieces = chunks_.compute(attempt.index);
  ++setup_.stats->chunks_computed;
  setup_.stats->bytes_computed += chunks_.chunk_bytes(attempt.index);
  deliver(attempt, pieces);
}

void ComputedReader::deliver(const Attempt& attempt, const std::vector<Piece>& pieces) {
  for (size_t slot = 0; slot < pieces.size(); ++slot)
    setup_.engine.pieces.insert(piece_key(attempt.index, slot), pieces[slot], pieces[slot]->size());
  std::unique_lock lock(mutex_);
  Flight* flight = flight_of(attempt);
  if (flight == nullptr) return;
  const std::vector<Waiter> waiters = std::exchange(flight->waiters, {});
  const bool stores =
      cached_->entry() != nullptr && (attempt.stage == Stage::Computing || flight->must_store);
  flight->latest.stage = Stage::Storing;
  flight->pieces = pieces;
  if (!stores) flights_.erase(attempt.index);
  lock.unlock();
  // The write is queued first, so that an unmount which follows the last read waits for it.
  if (stores) store(attempt.index, pieces);
  for (const Waiter& waiter : waiters) waiter.answer(pieces, "");
}

void ComputedReader::store(size_t index, const std::vector<Piece>& pieces) {
  const auto self = std::static_pointer_cast<ComputedReader>(shared_from_this());
  const auto end_flight = [self, index] {
    const std::lock_guard lock(self->mutex_);
    self->flights_.erase(index);
  };
  const auto write = [self, index, pieces, end_flight] {
    if (self->cached_->store(index, pieces)) self->setup_.engine.janitor.watch(self->cached_);
    end_flight();
  };
  const auto redo = [weak = std::weak_ptr(self), index] {
    if (const auto reader = weak.lock()) reader->store_again(index);
  };
  if (!setup_.engine.writes.submit(this, {chunks_.chunk_bytes(index), write, redo})) end_flight();
}

void ComputedReader::give_up(const Attempt& attempt, const std::string& error) {
  std::unique_lock lock(mutex_);
  Flight* flight = flight_of(attempt);
  // The more urgent attempt has a later deadline, and speaks for the readers.
  if (flight == nullptr || flight->latest.urgency != attempt.urgency) return;
  std::vector<Waiter> waiters = std::move(flight->waiters);
  flights_.erase(attempt.index);
  lock.unlock();
  const auto timeout = attempt.stage == Stage::LoadingSources ? lazy_deadline() : std::nullopt;
  const auto is_late = [&, now = Moment::clock::now()](Moment arrival) {
    return timeout && now >= arrival + *timeout;
  };
  for (Waiter& waiter : waiters) {
    // One that came later has time left of its own.
    if (is_late(attempt.arrival) && !is_late(waiter.arrival)) {
      demand(attempt.index, std::move(waiter));
    } else {
      waiter.answer({}, error);
    }
  }
}

}  // namespace graftfs
