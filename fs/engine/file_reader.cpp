#include "fs/engine/file_reader.h"

#include <algorithm>
#include <deque>

#include "fs/engine/copy_writer.h"

namespace graftfs {
namespace {

// A buffer of this thread's, valid until its next call.
Bytes scratch(uint64_t length) {
  thread_local Buffer buffer;
  if (buffer.size() < length) buffer = Buffer(length);
  return buffer.bytes().first(length);
}

}  // namespace

// One read that is made of several parts, and is answered when the last arrives.
struct FileReader::Gathering {
  struct Part {
    Piece piece;
    ByteRange range;  // Within the piece.
  };

  void count_down(const std::string& error) {
    if (!error.empty() && !failed.exchange(true)) reader->fail_read(*reply, error);
    if (--missing > 0 || failed) return;
    std::vector<ConstBytes> spans;
    spans.reserve(parts.size());
    for (const auto& [piece, range] : parts)
      spans.push_back(piece->bytes().subspan(range.offset, range.length));
    reader->succeed(*reply, spans);
  }

  std::shared_ptr<FileReader> reader;
  std::shared_ptr<Reply> reply;
  std::deque<Part> parts;  // A deque, since other threads fill parts while more are added.
  std::atomic<size_t> missing = 1;
  std::atomic<bool> failed = false;
};

std::shared_ptr<FileReader> FileReader::create(Setup setup) {
  Engine& engine = setup.engine;
  return engine.make_disposed<FileReader>(std::move(setup));
}

FileReader::FileReader(Setup setup)
    : setup_(std::move(setup)),
      cached_(setup_.engine.make_disposed<CachedShard>(
          setup_.may_cache && file().is_composed() ? setup_.engine.cache.get() : nullptr,
          setup_.file, setup_.label)),
      copies_(setup_.engine, setup_.file),
      computed_(file().computed()
                    ? std::make_shared<ComputedReader>(setup_.engine, cached_, setup_.stats)
                    : nullptr) {}

const FileReader::Inputs& FileReader::inputs() {
  std::call_once(inputs_found_, [&] {
    inputs_.sources = file().sources();
    std::ranges::copy_if(inputs_.sources, std::back_inserter(inputs_.downloads),
                         &SourceFile::is_download);
  });
  return inputs_;
}

bool FileReader::is_local() { return std::ranges::all_of(sources(), &SourceFile::local); }

std::shared_ptr<const FinishedShard> FileReader::whole_in_cache() const {
  const auto shard = cached_->finished();
  return shard && !file().is_mixed() && shard->may_be_shared() ? shard : nullptr;
}

void FileReader::check_sources() {
  for (const SourceFile* source : sources()) source->check_unchanged();
}

void FileReader::check_downloads() {
  for (const SourceFile* source : inputs().downloads) source->check_download();
}

void FileReader::restart() {
  copies_.restart();
  if (computed_) computed_->restart();
}

void FileReader::open(bool wants_backing, const std::shared_ptr<const FinishedShard>& in_use,
                      const Opened& then) {
  const auto self = shared_from_this();
  setup_.engine.disks(sources()).run(
      Urgency::Demand, [self] { self->check_sources(); },
      [=](const std::string& error) {
        if (!error.empty()) return then(error, {});
        self->find_backing(wants_backing, in_use, then);
      });
}

void FileReader::find_backing(bool wants_backing,
                              const std::shared_ptr<const FinishedShard>& in_use,
                              const Opened& then) {
  if (file().is_small()) return then("", {});
  if (const SourceFile* source = file().whole_source()) return then("", {source});
  if (cached_->entry() == nullptr) return then("", {});
  const auto self = shared_from_this();
  const auto answer = [self, then] { then("", {.shard = self->whole_in_cache()}); };
  setup_.engine.cache_reads.run(
      Urgency::Demand,
      [self, in_use] {
        if (in_use) in_use->look();
        self->cached_->find_finished();
      },
      [=](const std::string& error) {
        // The kernel would wait for a stalled disk, where we can do without it.
        if (!error.empty()) return then("", {});
        Engine& engine = self->setup_.engine;
        // The kernel gives this open the same file, so it has to wait for the check.
        if (in_use && in_use->trust() == FinishedShard::Trust::Unchecked)
          return engine.disks({}).run(
              Urgency::Demand, [in_use, &engine] { in_use->check(engine.budget.threads); },
              [then](const std::string& failure) { then(failure, {}); });
        const auto shard = self->cached_->finished();
        if (!shard) return self->try_to_finish(wants_backing, answer);
        if (shard->trust() != FinishedShard::Trust::Vouched) engine.janitor.watch(self->cached_);
        answer();
      });
}

// If a clone takes long, this open does without it and a later one finds it.
void FileReader::try_to_finish(bool wants_backing, const Workers::Task& then) {
  if (computed_) setup_.engine.janitor.watch(cached_);
  if (computed_ || !wants_backing) return then();
  setup_.engine.cache_upkeep.run(
      Urgency::Demand,
      [this, self = shared_from_this()] {
        std::call_once(clone_tried_, [&] {
          clone_into_cache(*setup_.engine.cache, *cached_, setup_.label);
          cached_->find_finished();
        });
      },
      [then](const std::string& /*error*/) { then(); });
}

// A finished file of the cache is read piece by piece too, since each has its checksum.
// Looking at a header, or at one small tensor, must not set off much work. So the kernel's
// readahead from the header does not count, and the window only grows with what has been read.
void FileReader::read(uint64_t offset, uint64_t length, const std::shared_ptr<Reply>& reply) {
  if (offset >= file().size || length == 0) return reply->send({});
  const Read read{{offset, std::min(length, file().size - offset)}, reply, Moment::clock::now()};
  if (!file().is_small()) setup_.engine.last_read = read.arrival;
  if ((requested_ += read.range.length) > file().size / 2) cached_->note_load();
  const bool is_copy =
      !computed_ || total_length(file().copied_ranges(read.range)) == read.range.length;
  is_copy ? read_copy(read) : gather(read);
  const uint64_t end = end_of(read.range);
  if (!is_past_header(end - 1)) return;
  const uint64_t rest = prefetch({end, std::min(prefetch_window(), loaded_ += read.range.length)});
  const auto next = successor_.lock();
  if (next && rest > 0 && loaded_ > file().size / 2 && !next->whole_in_cache())
    next->prefetch({next->file().data_start, rest});
}

// The janitor lets the claim go again, finishes a file that is full, and checks one that is
// finished.
CachedShard::Claim FileReader::claim_ahead() {
  cached_->note_warming();
  const CachedShard::Claim claim = cached_->claim();
  const auto shard = cached_->finished();
  if (claim == CachedShard::Claim::Writing ||
      (shard && shard->trust() != FinishedShard::Trust::Vouched))
    setup_.engine.janitor.watch(cached_);
  return claim;
}

// Prefetched pieces must stay in memory until their reader comes.
uint64_t FileReader::prefetch_window() const {
  return computed_ ? setup_.engine.pieces.prefetch_share() : setup_.engine.budget.page_in_bytes;
}

uint64_t FileReader::prefetch(ByteRange range) {
  const uint64_t rest = !computed_ || file().is_mixed() ? copies_.prefetch(range) : 0;
  return computed_ ? computed_->prefetch(range) : rest;
}

void FileReader::read_copy(const Read& read) {
  const auto self = shared_from_this();
  const auto answer = [this, self, read] {
    if (const auto spliced = copies_.splice(read.range)) {
      setup_.stats->bytes_served += read.range.length;
      return read.reply->send_piped(spliced->pipe, read.range.length);
    }
    const Bytes bytes = scratch(read.range.length);
    file().read(read.range.offset, bytes);
    succeed(*read.reply, std::array<ConstBytes, 1>{bytes});
  };
  copies_.run(read.range, read.arrival, answer,
              [self, reply = read.reply](const std::string& error) {
                if (!error.empty())
                  self->fail_read(*reply, fmt::format("{}: {}", self->label(), error));
              });
}

void FileReader::gather(const Read& read) {
  const auto all = std::make_shared<Gathering>();
  all->reader = shared_from_this();
  all->reply = read.reply;
  for (uint64_t offset = read.range.offset, end = end_of(read.range); offset < end;) {
    const Extent& extent = file().extents[file().extent_at(offset)];
    Gathering::Part& part = all->parts.emplace_back();
    ++all->missing;
    if (extent.is_computed()) {
      const ChunkMap::Place place = cached_->chunks().place_of(offset);
      part.range = {offset - place.range.offset, std::min(end, end_of(place.range)) - offset};
      computed_->read(place, part.range.length, read.arrival,
                      [all, &part](const Piece& piece, const std::string& error) {
                        part.piece = piece;
                        all->count_down(error);
                      });
    } else {
      const auto buffer = std::make_shared<Buffer>(std::min(end, extent.end()) - offset);
      part = {buffer, {0, buffer->size()}};
      copies_.run(
          {offset, buffer->size()}, read.arrival,
          [this, all, offset, buffer] { file().read(offset, buffer->bytes()); },
          [this, all](const std::string& error) {
            all->count_down(error.empty() ? error : fmt::format("{}: {}", label(), error));
          });
    }
    offset += part.range.length;
  }
  all->count_down("");
}

void FileReader::succeed(Reply& reply, std::span<const ConstBytes> parts) {
  // The bytes may have been computed before a download was known to be wrong.
  try {
    check_downloads();
  } catch (const Error& error) {
    return fail_read(reply, fmt::format("{}: {}", setup_.label, error.what()));
  }
  for (const ConstBytes& part : parts) setup_.stats->bytes_served += part.size();
  reply.send(parts);
}

void FileReader::fail_read(Reply& reply, const std::string& message) const {
  setup_.stats->record_error(message);
  reply.fail();
}

}  // namespace graftfs
