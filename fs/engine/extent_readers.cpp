#include "fs/engine/extent_readers.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "fs/engine/work.h"

namespace graftfs {
namespace {

constexpr uint64_t kPrefetchBlockBytes = 4 * kMiB;
// Splicing saves about a tenth of a cold load.
// The limit is above an unprivileged mount's readahead, since all of a user's pipes share one small
// allowance.
constexpr uint64_t kSmallestSplice = 256 * kKiB;

// Puts a range of `file` into this thread's pipe, as references to its cached pages. Returns the
// end to read, which holds exactly that range until the next call, or null.
const File* pipe_pages(const File& file, uint64_t offset, uint64_t length) try {
  thread_local Pipe pipe;
  // What a failed read left behind must not reach the next.
  if (int left = 0; ::ioctl(pipe.output.fd(), FIONREAD, &left) != 0 || left > 0) pipe = Pipe();
  // A range that starts within a page takes one page more.
  const int room = static_cast<int>(length) + ::getpagesize();
  if (::fcntl(pipe.input.fd(), F_GETPIPE_SZ) < room &&
      ::fcntl(pipe.input.fd(), F_SETPIPE_SZ, room) < 0)
    return nullptr;
  auto from = static_cast<off_t>(offset);
  const ssize_t count =
      ::splice(file.fd(), &from, pipe.input.fd(), nullptr, length, SPLICE_F_NONBLOCK);
  return count == static_cast<ssize_t>(length) ? &pipe.output : nullptr;
} catch (const Error&) {
  return nullptr;  // No descriptors are left for a pipe.
}

}  // namespace

void CopyReader::run(ByteRange range, Moment arrival, const Workers::Task& read,
                     const IoQueue::Then& then) {
  std::vector<SourceSpan> spans = file_->copied_spans(range);
  if (spans.empty()) {
    read();  // A header or padding, which is in memory.
    return then("");
  }
  IoQueue& disks = engine_.disks(distinct_files(spans));
  if (!lazy_deadline(spans)) return disks.run(Urgency::Demand, read, then);
  engine_.load(std::move(spans), file_, Urgency::Demand, arrival,
               [&disks, read, then](const std::string& error) {
                 error.empty() ? disks.run(Urgency::Demand, read, then) : then(error);
               });
}

std::optional<CopyReader::Spliced> CopyReader::splice(ByteRange range) const {
  if (range.length < kSmallestSplice) return std::nullopt;
  const std::vector<SourceRun> runs = file_->source_runs(range);
  if (runs.empty() || runs[0].span.length != range.length) return std::nullopt;
  const SourceSpan& span = runs[0].span;
  auto lease = span.file->hold_still();
  const File* pipe = lease ? pipe_pages(*span.file->local(), span.offset, span.length) : nullptr;
  if (pipe == nullptr) return std::nullopt;
  span.file->check_unchanged();
  return Spliced{*pipe, std::move(lease)};
}

void CopyReader::restart() {
  const std::lock_guard lock(mutex_);
  prefetched_.clear();
}

uint64_t CopyReader::prefetch(ByteRange range) {
  const uint64_t end = std::min(file_->size, end_of(range));
  const std::lock_guard lock(mutex_);
  prefetched_.resize(ceil_div(file_->size, kPrefetchBlockBytes));
  for (uint64_t block = ceil_div(range.offset, kPrefetchBlockBytes);
       block * kPrefetchBlockBytes < end; ++block) {
    if (prefetched_[block]) continue;
    prefetched_[block] = true;
    const uint64_t start = block * kPrefetchBlockBytes;
    const auto spans =
        file_->copied_spans({start, std::min(kPrefetchBlockBytes, file_->size - start)});
    if (spans.empty()) continue;
    // It downloads nothing: each download already reaches ahead of its read.
    engine_.disks(distinct_files(spans))
        .workers()
        .submit(Urgency::Prefetch, [spans, owner = file_] {
          for (const SourceSpan& span : spans) span.file->page_in({span.offset, span.length});
        });
  }
  return end_of(range) - end;
}

class ComputedReader::Chunk final : public ChunkWork {
 public:
  Chunk(std::shared_ptr<ComputedReader> reader, size_t index, Urgency urgency)
      : ChunkWork(reader->shard_, index), reader_(std::move(reader)), urgency_(urgency) {}

  std::optional<Pieces> recall() override {
    return gather([&](size_t slot) {
      return reader_->engine_.pieces.find(reader_->piece_key(index_, slot));
    });
  }

  void keep(const WorkResult& result, const Workers::Task& done) override {
    // Spare work must not evict the pieces that wait for a reader.
    for (size_t slot = 0; urgency_ != Urgency::Spare && slot < result.pieces.size(); ++slot)
      reader_->engine_.pieces.add(reader_->piece_key(index_, slot), result.pieces[slot]);
    if (!result.is_fresh) return done();
    ++reader_->stats_->chunks_computed;
    reader_->stats_->bytes_computed += shard_->chunks().chunk_bytes(index_);
    reader_->write_behind(index_, result.pieces, done);
  }

 private:
  const std::shared_ptr<ComputedReader> reader_;
  const Urgency urgency_;
};

PieceMemory::Key ComputedReader::piece_key(size_t index, size_t slot) const {
  return {number_, shard_->chunks().chunk(index).first_piece + slot};
}

void ComputedReader::schedule(size_t index, Urgency urgency, Moment arrival, Scheduler::Then then) {
  engine_.scheduler.schedule(std::make_shared<Chunk>(shared_from_this(), index, urgency), urgency,
                             arrival, std::move(then));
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

// A file's writes start in order, so an empty one tells when the chunk's has had its turn.
void ComputedReader::compute_ahead(size_t index, const IoQueue::Then& then) {
  schedule(index, Urgency::Spare, Moment::clock::now(),
           [this, index, then](const WorkResult& result) {
             if (!result.error.empty()) return then(shard_->chunks().describe(index, result.error));
             if (!result.is_fresh && !shard_->has(index)) write_behind(index, result.pieces, [] {});
             engine_.writes.submit(this, {0, [then] { then(""); }, nullptr});
           });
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
