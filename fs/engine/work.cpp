#include "fs/engine/work.h"

#include "fs/cache/cache.h"
#include "fs/cache/records.h"
#include "fs/engine/engine.h"
#include "overlay/tensor/reduction.h"

namespace graftfs {
namespace {

// Where the cache keeps a reduction: in a file named by its own digest, so that every shard and
// view that needs it finds it. The reductions of one source file share an entry, and are evicted
// together. Every call may wait for the cache's disk.
class StoredReduction {
 public:
  // Make it before the inputs are read, since its key names the downloads that they come from.
  StoredReduction(Cache& cache, ReductionPtr reduction)
      : cache_(cache), reduction_(std::move(reduction)) {
    Needs needs{.reductions = {reduction_.get()}};
    add_inputs_of_reductions(needs);
    key_ = key_with_downloads(reduction_->traits().digest, distinct_files(needs.spans));
    Hasher entry;
    entry.add("reductions");
    if (!needs.spans.empty()) {
      // Each addition to an entry counts its files, so a very large source gets several.
      const SourceSpan& first = needs.spans.front();
      entry.add(first.file->facts().identity).add(first.offset / (8 * kGiB));
      label_ = first.file->facts().label;
    }
    entry_key_ = entry.finish();
  }

  // Sets the value, if the cache has it undamaged.
  bool restore() const try {
    const auto entry = cache_.existing_entry(entry_key_);
    if (!entry) return false;
    const uint64_t size = reduction_->traits().size;
    const auto value = decode_note(key_, read_file(entry->folder() / to_hex(key_), size + kKiB));
    if (!value || value->size() != size) return false;
    reduction_->set_value(bytes_of(*value));
    return true;
  } catch (const Error&) {
    return false;
  }

  void store() const {
    const auto entry = cache_.entry(entry_key_, "reductions", label_);
    if (!entry) return;
    const std::string note = encode_note(key_, text_of(reduction_->value()));
    uint64_t bytes = note.size() + 4 * kKiB;  // Each file is rounded up to a block.
    std::error_code absent;
    for (const auto& file : std::filesystem::directory_iterator(entry->folder(), absent))
      if (const uint64_t size = file.file_size(absent); !absent) bytes += size + 4 * kKiB;
    if (entry->reserve(bytes)) replace_file(entry->folder() / to_hex(key_), note);
  }

 private:
  Cache& cache_;
  ReductionPtr reduction_;
  Digest key_, entry_key_;
  std::string label_;
};

class ReductionWork final : public Work, public std::enable_shared_from_this<ReductionWork> {
 public:
  ReductionWork(Engine& engine, const Reduction& reduction)
      : Work({&reduction, 0}), engine_(engine), reduction_(reduction.shared_from_this()) {}

  std::optional<Pieces> recall() override { return done_if(reduction_->ready()); }

  bool may_be_cached() const override {
    return !engine_.cache->is_off() && reduction_->input_bytes() >= kLeastStoredReductionBytes;
  }

  std::optional<Pieces> load() override {
    const auto stored = std::make_shared<StoredReduction>(*engine_.cache, reduction_);
    {
      const std::lock_guard lock(mutex_);
      // A lookup that timed out may end after the first parts were read.
      if (!has_started_) stored_ = stored;
    }
    return done_if(stored->restore());
  }

  // Only a window of parts is started, since a summary is held until all before it have been
  // combined.
  std::vector<WorkPtr> next_parts() override {
    constexpr size_t kPartsPerThread = 3;
    std::vector<WorkPtr> parts;
    const std::lock_guard lock(mutex_);
    has_started_ = true;
    const size_t end =
        std::min(reduction_->part_count(), combined_ + kPartsPerThread * engine_.budget.threads);
    for (size_t part = combined_; part < end; ++part)
      if (!early_.contains(part)) parts.push_back(std::make_shared<Part>(shared_from_this(), part));
    return parts;
  }

  Pieces compute() override {
    std::unique_lock lock(mutex_);
    const Reduction::Totals totals = totals_;
    lock.unlock();
    const std::vector<float> value = reduction_->conclude(totals);
    reduction_->set_value(std::as_bytes(std::span(value)));
    ++engine_.reductions_computed;
    return {};
  }

  void keep(const WorkResult& result, const Workers::Task& done) override {
    std::unique_lock lock(mutex_);
    const auto stored = stored_;
    lock.unlock();
    if (result.is_fresh && stored && engine_.purpose != Purpose::Read)
      engine_.writes.submit(&engine_, {0, [stored] { stored->store(); }, nullptr});
    done();
  }

 private:
  class Part final : public Work {
   public:
    Part(std::shared_ptr<ReductionWork> whole, size_t index)
        : Work({whole.get(), index}), whole_(std::move(whole)), index_(index) {}

    std::optional<Pieces> recall() override {
      const std::lock_guard lock(whole_->mutex_);
      return done_if(whole_->has(index_));
    }

    Needs needs() const override {
      Needs all;
      whole_->reduction_->collect(index_, all);
      return all;
    }

    Pieces compute() override {
      whole_->add(index_, whole_->reduction_->summarize(index_));
      return {};
    }

   private:
    std::shared_ptr<ReductionWork> whole_;
    size_t index_;
  };

  static std::optional<Pieces> done_if(bool is_done) {
    return is_done ? std::optional(Pieces()) : std::nullopt;
  }

  // Needs `mutex_`.
  bool has(size_t part) const { return part < combined_ || early_.contains(part); }

  void add(size_t part, Reduction::Summary summary) {
    const std::lock_guard lock(mutex_);
    if (!has(part)) early_.emplace(part, std::move(summary));
    for (; early_.contains(combined_); ++combined_)
      reduction_->combine(totals_, early_.extract(combined_).mapped());
  }

  Engine& engine_;
  const ReductionPtr reduction_;

  std::mutex mutex_;  // No file is touched under it.
  bool has_started_ = false;
  std::shared_ptr<StoredReduction> stored_;
  size_t combined_ = 0;  // How many parts are in `totals_`.
  Reduction::Totals totals_;
  std::map<size_t, Reduction::Summary> early_;
};

}  // namespace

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

WorkPtr reduction_work(Engine& engine, const Reduction& reduction) {
  return std::make_shared<ReductionWork>(engine, reduction);
}

}  // namespace graftfs
