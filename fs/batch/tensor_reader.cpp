#include "fs/batch/tensor_reader.h"

#include <sys/mman.h>
#include <unistd.h>

#include <unordered_map>

namespace graftfs {
namespace {

constexpr uint64_t kMovedBlockBytes = 4 * kMiB;
// Computing this much between two runs costs less than scheduling them apart.
constexpr uint64_t kLongestComputedGap = 16 * kKiB;
// Work under way holds no memory of its own, and this much keeps a disk busy.
constexpr size_t kLoadingWindow = 48;

// A block of a tensor that is only moved.
class MovedBlock final : public Work {
 public:
  MovedBlock(DataPtr data, const TensorReader::Request& block)
      : Work({this, 0}), data_(std::move(data)), block_(block) {}

  Needs needs() const override {
    Needs all;
    data_->collect(block_.offset, block_.out.size(), all);
    return all;
  }

  Pieces compute() override {
    if (!block_.is_mapped) {
      data_->read(block_.offset, block_.out);
      return {};
    }
    // This spares the loader its page faults, and an unreadable page is an error and not SIGBUS.
    const size_t before = reinterpret_cast<uintptr_t>(block_.out.data()) % ::getpagesize();
    const bool is_unreadable = ::madvise(block_.out.data() - before, before + block_.out.size(),
                                         MADV_POPULATE_READ) != 0 &&
                               errno == EFAULT;
    const SourceFile& source = *needs().spans.front().file;
    source.check_unchanged();
    if (is_unreadable) fail("{}: cannot read it", source.facts().label);
    return {};
  }

 private:
  const DataPtr data_;
  const TensorReader::Request block_;
};

}  // namespace

// What one call wants of one chunk. Only compute() and keep() touch the caller's memory, since a
// lookup that has timed out may outlive the call.
class TensorReader::Rows final : public Work {
 public:
  Rows(TensorReader& reader, size_t file, std::shared_ptr<CachedShard> shard, size_t index)
      : Work({this, 0}),
        reader_(reader),
        file_(file),
        shard_(std::move(shard)),
        index_(index),
        chunk_(shard_->chunks().chunk(index)),
        job_(*chunk_.source.job),
        first_(reader.stores_ ? chunk_.first_unit : UINT64_MAX),
        end_(reader.stores_ ? chunk_.first_unit + chunk_.units : 0) {}

  // `offset` counts in the job's output. Declines a run that lies far from the earlier ones.
  bool want(size_t slot, uint64_t offset, Bytes out) {
    const uint64_t unit_bytes = job_.outputs()[output_of(slot)].unit_bytes;
    const uint64_t first = offset / unit_bytes, end = ceil_div(offset + out.size(), unit_bytes);
    const uint64_t gap = kLongestComputedGap / unit_bytes;
    if (!wants_.empty() && (first > end_ + gap || end + gap < first_)) return false;
    wants_.push_back({slot, offset, out});
    first_ = std::min(first_, first);
    end_ = std::max(end_, end);
    return true;
  }

  std::optional<Pieces> recall() override {
    return gather([&](size_t slot) { return reader_.spare_pieces_.find(spare_key(slot)); });
  }
  bool may_be_cached() const override { return shard_->may_have(index_); }
  std::optional<Pieces> load() override {
    return gather([&](size_t slot) { return shard_->load(index_, slot); });
  }

  Needs needs() const override {
    Needs all;
    job_.collect(first_, end_ - first_, all);
    return all;
  }

  // The result has the pieces that did not go straight to the caller.
  Pieces compute() override {
    std::vector<std::shared_ptr<Buffer>> buffers(job_.outputs().size());
    std::vector<Bytes> spans(buffers.size());
    for (size_t output = 0; output < spans.size(); ++output) {
      const ByteRange range = job_.output_range(output, first_, end_ - first_);
      for (const Want& want : wants_)
        if (output_of(want.slot) == output && want.out.size() == range.length && is_direct(want))
          spans[output] = want.out;
      if (spans[output].empty())
        spans[output] = (buffers[output] = std::make_shared<Buffer>(range.length))->bytes();
      reader_.computed_bytes_ += range.length;
    }
    job_.run(first_, end_ - first_, spans);
    for (const Want& want : wants_) give(want, first_, spans[output_of(want.slot)]);
    Pieces pieces(chunk_.piece_count());
    for (size_t slot = 0; slot < pieces.size(); ++slot) pieces[slot] = buffers[output_of(slot)];
    return pieces;
  }

  void keep(const WorkResult& result, const Workers::Task& done) override {
    if (!result.is_fresh) {
      for (const Want& want : wants_) {
        give(want, chunk_.first_unit, result.pieces[want.slot]->bytes());
        if (want.out.size() == result.pieces[want.slot]->size())
          reader_.spare_pieces_.erase(spare_key(want.slot));
      }
    } else if (end_ - first_ == chunk_.units) {
      for (size_t slot = 0; slot < result.pieces.size(); ++slot)
        if (const Piece& piece = result.pieces[slot];
            piece && std::ranges::count(wants_, slot, &Want::slot) == 0)
          reader_.spare_pieces_.insert(spare_key(slot), piece, piece->size());
    }
    done();
  }

  // Takes the result for the caller, who waits.
  void finish(Engine& engine, const WorkResult& result) const {
    if (!result.error.empty()) throw Error(shard_->chunks().describe(index_, result.error));
    if (!result.is_fresh) {
      for (const SourceFile* source : distinct_files(needs().spans)) source->check_unchanged();
    } else if (reader_.stores_ && shard_->store(index_, result.pieces)) {
      engine.janitor.watch(shard_);
    }
  }

 private:
  struct Want {
    size_t slot;
    uint64_t offset;
    Bytes out;
  };

  size_t output_of(size_t slot) const {
    return shard_->chunks().file().extents[chunk_.source.extents[slot]].output;
  }
  std::pair<size_t, size_t> spare_key(size_t slot) const {
    return {file_, chunk_.first_piece + slot};
  }

  // Kernels expect their outputs to be aligned as in a buffer of their own.
  bool is_direct(const Want& want) const {
    return !reader_.stores_ &&
           (reinterpret_cast<uintptr_t>(want.out.data()) - want.offset) % sizeof(uint64_t) == 0;
  }

  // `made` is the want's output from the unit `first` on.
  void give(const Want& want, uint64_t first, ConstBytes made) const {
    if (made.data() == want.out.data()) return;
    const uint64_t start = job_.output_range(output_of(want.slot), first, 0).offset;
    std::ranges::copy(made.subspan(want.offset - start, want.out.size()), want.out.begin());
  }

  // The pieces that are wanted, or nothing.
  std::optional<Pieces> gather(const std::function<Piece(size_t slot)>& find) const {
    Pieces pieces(chunk_.piece_count());
    for (const Want& want : wants_)
      if (!pieces[want.slot] && !(pieces[want.slot] = find(want.slot))) return std::nullopt;
    return pieces;
  }

  TensorReader& reader_;
  const size_t file_;
  const std::shared_ptr<CachedShard> shard_;
  const size_t index_;
  const ChunkMap::Chunk chunk_;
  const Job& job_;
  // These three do not change once the work is scheduled.
  uint64_t first_, end_;  // The units to compute.
  std::vector<Want> wants_;
};

TensorReader::TensorReader(const View& view, Cache& cache, bool stores)
    : cache_(cache), stores_(stores && !cache.is_off()) {
  std::unordered_map<const Job*, size_t> groups;
  for (const ViewFilePtr& file : view.files) {
    if (file->tensors.empty()) continue;
    for (const PlacedTensor& placed : file->tensors) {
      size_t group = entries_.size();
      if (const auto* output = as_job_data(placed.tensor().data_ref()))
        group = groups.try_emplace(&output->job(), group).first->second;
      // Some files cache their moved tensors too, and would never be finished without them.
      const bool has_chunks = stores_ ? file->extents[file->extent_at(placed.offset)].is_computed()
                                      : placed.tensor().data_ref().traits().computed;
      entries_.push_back({placed, files_.size(), group, has_chunks});
    }
    files_.push_back(file);
  }
  shards_.resize(files_.size());
}

Digest TensorReader::digest() const {
  Hasher hasher;
  // A file of numpy's has its tensor's name only in its path.
  for (const ViewFilePtr& file : files_) hasher.add(file->path).add(file->digest);
  return hasher.finish();
}

std::shared_ptr<CachedShard> TensorReader::shard(size_t file) {
  const std::lock_guard lock(mutex_);
  if (!shards_[file]) {
    shards_[file] = stores_
                        ? std::make_shared<CachedShard>(&cache_, files_[file], files_[file]->path)
                        : std::make_shared<CachedShard>(cache_, files_[file]);
  }
  return shards_[file];
}

void TensorReader::read(Engine& engine, std::span<const Request> requests) {
  std::vector<WorkPtr> works;
  std::map<std::pair<size_t, size_t>, std::shared_ptr<Rows>> chunks;
  for (const Request& request : requests) {
    if (request.out.empty()) continue;
    const Entry& entry = entries_[request.tensor];
    const DataPtr data = entry.placed.tensor().data();
    const std::shared_ptr<CachedShard> cached = entry.has_chunks ? shard(entry.file) : nullptr;
    for (uint64_t done = 0, length = 0; done < request.out.size(); done += length) {
      const uint64_t offset = request.offset + done, left = request.out.size() - done;
      if (!cached) {
        length = std::min(left, kMovedBlockBytes);
        works.push_back(std::make_shared<MovedBlock>(
            data,
            Request{request.tensor, offset, request.out.subspan(done, length), request.is_mapped}));
        continue;
      }
      const ChunkMap::Place place = cached->chunks().place_of(entry.placed.offset + offset);
      length = std::min(left, end_of(place.range) - entry.placed.offset - offset);
      std::shared_ptr<Rows>& rows = chunks[{entry.file, place.chunk}];
      while (!rows || !rows->want(place.slot, offset, request.out.subspan(done, length))) {
        rows = std::make_shared<Rows>(*this, entry.file, cached, place.chunk);
        works.push_back(rows);
      }
    }
  }
  run_batch(
      engine, works.size(), 2 * engine.budget.threads + kLoadingWindow,
      [&](size_t index) { return works[index]; },
      [&](size_t index, const WorkResult& result) {
        if (const auto* rows = dynamic_cast<const Rows*>(works[index].get()))
          return rows->finish(engine, result);
        if (!result.error.empty()) throw Error(result.error);
      });
}

void TensorReader::check_sources() {
  std::unique_lock lock(mutex_);
  if (!sources_) {
    std::set<const SourceFile*> all;
    for (const ViewFilePtr& file : files_)
      for (const SourceFile* source : file->sources()) all.insert(source);
    sources_.emplace(all.begin(), all.end());
  }
  const std::vector<const SourceFile*> sources = *sources_;
  lock.unlock();
  for (const SourceFile* source : sources) {
    source->is_stale();  // It also notices a write that left the file's times as they were.
    source->check_unchanged();
  }
}

}  // namespace graftfs
