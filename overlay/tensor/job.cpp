#include "overlay/tensor/job.h"

#include <algorithm>

#include "base/buffer.h"
#include "base/error.h"
#include "base/text.h"
#include "overlay/tensor/reduction.h"

namespace graftfs {
namespace {

// A chunk is large enough to make its bookkeeping cheap, and small enough that one page fault
// does not wait long.
constexpr uint64_t kChunkOutputBytes = 512 * kKiB;
constexpr uint64_t kChunkInputBytes = 4 * kMiB;

ByteRange units_range(uint64_t size, uint64_t unit_bytes, uint64_t first, uint64_t count) {
  const auto place = [&](uint64_t unit) {
    return static_cast<uint64_t>(std::min<__uint128_t>(size, __uint128_t{unit} * unit_bytes));
  };
  return {place(first), place(first + count) - place(first)};
}

}  // namespace

ByteRange JobInput::range_beside(ByteRange made) const {
  if (slab_bytes == 0) return {0, data->size()};
  const uint64_t first = made.offset / slab_bytes;
  return units_range(data->size(), slab_bytes, first, ceil_div(end_of(made), slab_bytes) - first);
}

struct Job::Method {
  std::string label, definition;
  uint64_t units;
  std::vector<JobOutput> outputs;
  decltype(JobSpec::kernel) kernel;
  uint64_t pass_bytes;
  decltype(JobSpec::read_output) read_output;
  std::optional<Dtype> rounds;
};

Job::Job(std::shared_ptr<const Method> method, std::vector<JobInput> inputs,
         std::vector<ReductionPtr> reductions)
    : method_(std::move(method)), inputs_(std::move(inputs)), reductions_(std::move(reductions)) {
  Data::Traits traits{.computed = true};
  Hasher hasher;
  hasher.add("job").add(method_->label).add(method_->definition).add(units());
  uint64_t read = 1, written = 1;  // Bytes of one unit in the largest input and output.
  hasher.add(inputs_.size());
  for (const JobInput& input : inputs_) {
    traits.inherit(input.data->traits());
    hasher.add(input.data->traits().digest).add(input.unit_bytes);
    read = std::max(read, std::min(input.unit_bytes, input.data->size()));
  }
  hasher.add(outputs().size());
  for (const JobOutput& output : outputs()) {
    if (units_range(output.size, output.unit_bytes, 0, units()).length != output.size)
      fail("the units of {} do not cover its output", method_->label);
    hasher.add(output.size).add(output.unit_bytes);
    // An output that the first unit fills says nothing about the size of the others.
    if (output.unit_bytes < output.size) written = std::max(written, output.unit_bytes);
  }
  for (const ReductionPtr& reduction : reductions_) {
    traits.inherit(reduction->traits());
    hasher.add(reduction->traits().digest);
  }
  const Digest digest = hasher.finish();

  const uint64_t widest = std::max(read, written);
  if (widest > kMaxUnitBytes) {
    fail("{} would hold {} of rows in memory at once, over the limit of {}", origin(),
         human_size(widest), human_size(kMaxUnitBytes));
  }
  traits.grain = std::max(traits.grain, method_->pass_bytes);
  pass_units_ = std::max<uint64_t>(1, traits.grain / widest);
  const uint64_t wanted = std::min(kChunkOutputBytes / written, kChunkInputBytes / read);
  chunk_units_ = pass_units_ * std::max<uint64_t>(1, wanted / pass_units_);

  results_.reserve(outputs().size());
  for (const JobOutput& output : outputs()) {
    traits.size = output.size;
    traits.digest = Hasher().add("output").add(digest).add(results_.size()).finish();
    results_.emplace_back(traits, *this);
  }
}

uint64_t Job::units() const { return method_->units; }

std::optional<Dtype> Job::rounds() const { return method_->rounds; }

const std::vector<JobOutput>& Job::outputs() const { return method_->outputs; }

ByteRange Job::output_range(size_t output, uint64_t first, uint64_t count) const {
  return units_range(outputs()[output].size, outputs()[output].unit_bytes, first, count);
}

void Job::run(uint64_t first, uint64_t count, std::span<const Bytes> out) const {
  std::vector<Buffer> scratch;
  scratch.reserve(inputs_.size());
  for (const JobInput& input : inputs_) {
    scratch.emplace_back(
        units_range(input.data->size(), input.unit_bytes, first, std::min(count, pass_units_))
            .length);
  }
  std::vector<ConstBytes> pass_in(scratch.size());
  std::vector<Bytes> pass_out(out.size());
  for (uint64_t done = 0; done < count; done += pass_units_) {
    const uint64_t units = std::min(pass_units_, count - done);
    for (size_t i = 0; i < scratch.size(); ++i) {
      const JobInput& input = inputs_[i];
      const ByteRange range =
          units_range(input.data->size(), input.unit_bytes, first + done, units);
      const Bytes bytes = scratch[i].bytes().first(range.length);
      if (!bytes.empty()) input.data->read(range.offset, bytes);
      pass_in[i] = bytes;
    }
    for (size_t i = 0; i < out.size(); ++i) {
      pass_out[i] = out[i].subspan(output_range(i, first, done).length,
                                   output_range(i, first + done, units).length);
    }
    if (!method_->kernel({*this, first + done, units, pass_in, pass_out}))
      fail("NaN, infinity or overflow in {}", origin());
  }
}

ByteRange Job::input_range(const JobInput& input, uint64_t first, uint64_t count) const {
  return input.unit_bytes == 0 ? input.range_beside(output_range(0, first, count))
                               : units_range(input.data->size(), input.unit_bytes, first, count);
}

void Job::collect(uint64_t first, uint64_t count, Needs& needs) const {
  for (const JobInput& input : inputs_) {
    const ByteRange range = input_range(input, first, count);
    input.data->collect(range.offset, range.length, needs);
  }
  for (const ReductionPtr& reduction : reductions_) needs.reductions.push_back(reduction.get());
}

std::string Job::origin() const {
  std::vector<const Data*> inputs;
  inputs.reserve(inputs_.size());
  for (const JobInput& input : inputs_) inputs.push_back(input.data.get());
  return origin_of(method_->label, inputs);
}

size_t JobData::output() const { return this - job_.results_.data(); }

void JobData::read(uint64_t offset, Bytes out) const {
  if (job_.method_->read_output) return job_.method_->read_output(offset, out);
  const size_t outputs = job_.outputs().size(), own = output();
  const uint64_t unit_bytes = job_.outputs()[own].unit_bytes;
  while (!out.empty()) {
    const uint64_t first = offset / unit_bytes;
    const uint64_t count =
        std::min(job_.chunk_units(), ceil_div(offset + out.size(), unit_bytes) - first);
    const ByteRange range = job_.output_range(own, first, count);
    // Whole units go straight to the caller; a cut one, and the other outputs, go to scratch.
    const bool direct = range.offset == offset && range.length <= out.size();
    std::vector<Buffer> scratch(outputs);
    std::vector<Bytes> spans(outputs);
    for (size_t i = 0; i < outputs; ++i) {
      if (i != own || !direct) scratch[i] = Buffer(job_.output_range(i, first, count).length);
      spans[i] = i == own && direct ? out.first(range.length) : scratch[i].bytes();
    }
    job_.run(first, count, spans);
    const uint64_t taken = std::min(out.size(), range.offset + range.length - offset);
    if (!direct) std::ranges::copy(spans[own].subspan(offset - range.offset, taken), out.begin());
    offset += taken;
    out = out.subspan(taken);
  }
}

ByteRange JobData::units_of(ByteRange range) const {
  const uint64_t unit_bytes = job_.outputs()[output()].unit_bytes;
  const uint64_t first = range.offset / unit_bytes;
  return {first, ceil_div(end_of(range), unit_bytes) - first};
}

void JobData::collect(uint64_t offset, uint64_t length, Needs& needs) const {
  if (length == 0) return;
  const auto [first, count] = units_of({offset, length});
  job_.collect(first, count, needs);
}

uint64_t JobData::terms_in_part(ByteRange range) const {
  const auto [first, count] = units_of(range);
  uint64_t terms = 1 + job_.reductions_.size();
  for (const JobInput& input : job_.inputs_)
    terms += input.data->terms_in(job_.input_range(input, first, count));
  return terms;
}

std::string JobData::origin() const { return job_.origin(); }

std::shared_ptr<const Job::Method> method_of(JobSpec spec) {
  return std::make_shared<Job::Method>(Job::Method{
      std::move(spec.label), std::move(spec.definition), spec.units, std::move(spec.outputs),
      std::move(spec.kernel), spec.pass_bytes, std::move(spec.read_output), spec.rounds});
}

std::vector<DataPtr> make_job(JobSpec spec) {
  std::vector<JobInput> inputs = std::move(spec.inputs);
  std::vector<ReductionPtr> reductions = std::move(spec.reductions);
  return make_job(method_of(std::move(spec)), std::move(inputs), std::move(reductions));
}

std::vector<DataPtr> make_job(std::shared_ptr<const Job::Method> method,
                              std::vector<JobInput> inputs, std::vector<ReductionPtr> reductions) {
  const auto job =
      std::make_shared<const Job>(std::move(method), std::move(inputs), std::move(reductions));
  std::vector<DataPtr> outputs;
  outputs.reserve(job->results_.size());
  for (const JobData& result : job->results_) outputs.emplace_back(job, &result);
  return outputs;
}

}  // namespace graftfs
