#pragma once

#include <functional>
#include <typeinfo>

#include "codec/dtype.h"
#include "overlay/tensor/data.h"

namespace graftfs {

// No unit of a job, such as a row or a band of rows, may take more memory than this.
inline constexpr uint64_t kMaxUnitBytes = 32 * kMiB;

// Units [a, b) of a job are bytes [a * unit_bytes, b * unit_bytes) of each input and output,
// cut at its size.
struct JobInput {
  DataPtr data;
  uint64_t unit_bytes;  // 0 if the kernel reads what it needs of this input itself.
  // If set, the kernel reads only the slabs of this size that lie at the offsets of its first
  // output.
  uint64_t slab_bytes = 0;

  // The range of an input without units that may be read to make the output bytes `made`.
  ByteRange range_beside(ByteRange made) const;
};

struct JobOutput {
  uint64_t size;
  uint64_t unit_bytes;
};

using ReductionPtr = std::shared_ptr<const Reduction>;

class Job;

// A run of units small enough for the CPU's cache.
struct Pass {
  const Job& job;
  uint64_t first, count;
  std::span<const ConstBytes> in;  // Empty for the inputs that the kernel reads itself.
  std::span<const Bytes> out;
};

struct JobSpec {
  std::string label;  // For origins, as "cast f16".
  // With the label, this decides the cache key: the algorithm's version and every parameter
  // that affects a byte. Change it whenever the bytes change.
  std::string definition;
  uint64_t units;
  std::vector<JobInput> inputs;
  std::vector<JobOutput> outputs;
  // Fills every output. Returns false if it met NaN or infinity or a result overflowed. The
  // bytes must not depend on how the units are cut into passes.
  std::function<bool(const Pass&)> kernel;
  std::vector<ReductionPtr> reductions = {};
  // About how many bytes a pass covers, in its largest input or output.
  uint64_t pass_bytes = 256 * kKiB;
  // Set if units are much larger than passes. It answers the reads of later steps, which would
  // otherwise compute a unit again for each of their passes.
  std::function<void(uint64_t offset, Bytes out)> read_output = nullptr;
  // Set if the job only rounds its first input, which has this dtype, to another form. A second
  // input then has the importances of the columns.
  std::optional<Dtype> rounds = {};
};

// One output of a job, which owns it.
class JobData final : public Data {
 public:
  JobData(const Traits& traits, const Job& job) : Data(traits), job_(job) {}

  const Job& job() const { return job_; }
  size_t output() const;

  void read(uint64_t offset, Bytes out) const override;
  void collect(uint64_t offset, uint64_t length, Needs& needs) const override;
  std::string origin() const override;

 private:
  uint64_t terms_in_part(ByteRange range) const override;
  // The job's units that hold these bytes.
  ByteRange units_of(ByteRange range) const;

  const Job& job_;
};

// Returns null unless the data is an output of a job. This is quicker than a dynamic_cast.
inline const JobData* as_job_data(const Data& data) {
  return typeid(data) == typeid(JobData) ? static_cast<const JobData*>(&data) : nullptr;
}

// One computation with all its outputs.
class Job {
 public:
  // A spec without its inputs and reductions. The weights of one shape can share it.
  struct Method;

  Job(std::shared_ptr<const Method> method, std::vector<JobInput> inputs,
      std::vector<ReductionPtr> reductions);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  uint64_t units() const;
  std::optional<Dtype> rounds() const;
  const std::vector<JobOutput>& outputs() const;
  const std::vector<JobInput>& inputs() const { return inputs_; }
  const std::vector<ReductionPtr>& reductions() const { return reductions_; }

  // A chunk is the run of units that is scheduled and cached as one.
  uint64_t chunk_units() const { return chunk_units_; }
  ByteRange output_range(size_t output, uint64_t first, uint64_t count) const;

  // Fills one span for each output, of the length that output_range gives.
  void run(uint64_t first, uint64_t count, std::span<const Bytes> out) const;
  void collect(uint64_t first, uint64_t count, Needs& needs) const;
  std::string origin() const;

 private:
  friend class JobData;
  friend std::vector<DataPtr> make_job(std::shared_ptr<const Method> method,
                                       std::vector<JobInput> inputs,
                                       std::vector<ReductionPtr> reductions);

  // What these units may read of an input.
  ByteRange input_range(const JobInput& input, uint64_t first, uint64_t count) const;

  std::shared_ptr<const Method> method_;
  std::vector<JobInput> inputs_;
  std::vector<ReductionPtr> reductions_;
  std::vector<JobData> results_;
  uint64_t pass_units_, chunk_units_;
};

std::shared_ptr<const Job::Method> method_of(JobSpec spec);

// The data of each output, in order.
std::vector<DataPtr> make_job(JobSpec spec);
std::vector<DataPtr> make_job(std::shared_ptr<const Job::Method> method,
                              std::vector<JobInput> inputs, std::vector<ReductionPtr> reductions);

}  // namespace graftfs
