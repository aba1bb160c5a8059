#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "overlay/tensor/job.h"

namespace graftfs {

// A small value that takes a whole pass over its inputs, and that jobs need before they can run.
// Its parts are summarized on any threads and in any order, but combined in their own order, so
// the value does not depend on the threads.
class Reduction : public std::enable_shared_from_this<Reduction> {
 public:
  using Summary = std::vector<float>;
  using Totals = std::vector<double>;  // Empty at first.

  // `definition` names the algorithm, its version and every parameter that affects the value. Each
  // unit of each input is a part. A part may also read an input without units: all of it, or the
  // slabs at the part's offsets. The values of `earlier` are ready before any part is summarized.
  Reduction(std::string_view definition, std::vector<JobInput> inputs, uint64_t size,
            std::vector<ReductionPtr> earlier = {});
  virtual ~Reduction() = default;

  const Data::Traits& traits() const { return traits_; }
  const std::vector<JobInput>& inputs() const { return inputs_; }
  const std::vector<ReductionPtr>& earlier() const { return earlier_; }
  uint64_t input_bytes() const;

  size_t part_count() const;
  void collect(size_t part, Needs& needs) const;
  Summary summarize(size_t part) const;
  virtual void combine(Totals& totals, const Summary& next) const = 0;
  // The value, once every part is in `totals`.
  virtual std::vector<float> conclude(const Totals& totals) const = 0;

  bool ready() const { return ready_; }
  void set_value(ConstBytes value) const;
  // Unless it is ready, this thread computes it alone. Only `verify` relies on that.
  ConstBytes value() const;
  // The same, for a value that is one F32.
  float number() const;

 protected:
  virtual Summary summarize_range(const Data& input, ByteRange range) const = 0;

 private:
  std::pair<const Data*, ByteRange> find_part(size_t part) const;

  Data::Traits traits_;
  std::vector<JobInput> inputs_;
  std::vector<ReductionPtr> earlier_;
  mutable std::mutex mutex_;  // Held to set `value_`, which never changes once `ready_` is set.
  mutable std::vector<std::byte> value_;
  mutable std::atomic<bool> ready_ = false;
};

// Lets the views of one plan hold each reduction once, so that it is computed once.
class ReductionPool {
 public:
  template <typename Kind>
  ReductionPtr make(auto&&... arguments) {
    ReductionPtr made = std::make_shared<Kind>(std::forward<decltype(arguments)>(arguments)...);
    return reductions_.emplace(made->traits().digest, made).first->second;
  }

 private:
  std::map<Digest, ReductionPtr> reductions_;
};

}  // namespace graftfs
