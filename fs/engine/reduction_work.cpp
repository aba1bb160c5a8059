#include "fs/engine/reduction_work.h"

#include "fs/cache/stored_reduction.h"
#include "fs/engine/engine.h"

namespace graftfs {
namespace {

class ReductionWork final : public Work, public std::enable_shared_from_this<ReductionWork> {
 public:
  ReductionWork(Engine& engine, const Reduction& reduction)
      : Work({&reduction, 0}), engine_(engine), reduction_(reduction.shared_from_this()) {}

  std::optional<Pieces> recall() override { return done_if(reduction_->ready()); }

  bool may_be_cached() const override {
    return !engine_.cache->is_off() &&
           reduction_->input_bytes() >= StoredReduction::kLeastInputBytes;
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

  // A window of them, since a summary is held until all before it have been combined.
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

WorkPtr reduction_work(Engine& engine, const Reduction& reduction) {
  return std::make_shared<ReductionWork>(engine, reduction);
}

}  // namespace graftfs
