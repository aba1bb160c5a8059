#include "fs/batch/rounding_error.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "codec/arithmetic.h"
#include "fs/batch/batch.h"
#include "overlay/model/quant/forms.h"
#include "overlay/tensor/arithmetic.h"
#include "overlay/tensor/memo.h"
#include "overlay/tensor/reduction.h"

namespace graftfs {
namespace {

constexpr size_t kSampledRuns = 384;
constexpr uint64_t kLeastRunValues = 4096;

const Data& codes_of(const Tensor& weight) {
  const Quantized* parts = weight.quantized();
  return (parts != nullptr ? parts->parts.front().tensor : weight).data_ref();
}

// Some rows of one matrix, before and after they were rounded.
struct SampledRun {
  std::string_view name;
  const Job* job;
  DataPtr before, after, importances;  // All are F32. The last may be null.
  DataPtr first_row;
  size_t view;
  double error_square = 0;
  float largest = 0;
};

SampledRun run_at(const NamedTensor& weight, const Job& job, uint64_t place, size_t view) {
  const Shape& shape = weight.tensor.shape();
  const uint64_t columns = shape.back(), rows = shape[shape.size() - 2];
  const uint64_t count = std::min(ceil_div(kLeastRunValues, columns), rows);
  const uint64_t matrix = place / columns / rows;
  const uint64_t first = matrix * rows + std::min(place / columns % rows, rows - count);
  const auto rows_of = [&](const DataPtr& data, uint64_t start, uint64_t length) {
    return slice(data, start * columns * sizeof(float), length * columns * sizeof(float));
  };
  const std::vector<JobInput>& inputs = job.inputs();
  const DataPtr before = cast_tensor({*job.rounds(), shape, inputs[0].data}, Dtype::F32).data();
  return {weight.name,
          &job,
          rows_of(before, first, count),
          rows_of(cast_tensor(decode(weight.tensor, Dtype::F32), Dtype::F32).data(), first, count),
          inputs.size() > 1 ? rows_of(inputs[1].data, matrix, 1) : nullptr,
          rows_of(before, 0, 1),
          view};
}

// Lists the matrices in the order of their sources, so that all schemes sample nearly the same
// rows.
std::vector<const NamedTensor*> matrices_of(const View& view) {
  std::vector<std::pair<std::pair<std::string_view, uint64_t>, const NamedTensor*>> placed;
  for (const SharedTensor& each : view.tensors) {
    if (each->tensor.shape().size() < 2 || codes_of(each->tensor).size() == 0) continue;
    Needs needs;
    codes_of(each->tensor).collect(0, 1, needs);
    auto& place = placed.emplace_back(decltype(placed)::value_type::first_type(), each.get()).first;
    if (!needs.spans.empty()) place = {needs.spans[0].file->facts().label, needs.spans[0].offset};
  }
  std::ranges::stable_sort(placed, {}, &decltype(placed)::value_type::first);
  std::vector<const NamedTensor*> matrices(placed.size());
  std::ranges::transform(placed, matrices.begin(), &decltype(placed)::value_type::second);
  return matrices;
}

// A run falls in each of some equal parts of all values. One that is not rounded adds no error.
void add_runs(const View& view, size_t number, const std::set<Digest>& unchanged,
              std::vector<SampledRun>& runs) {
  const std::vector<const NamedTensor*> matrices = matrices_of(view);
  std::vector<uint64_t> starts{0};
  for (const NamedTensor* matrix : matrices)
    starts.push_back(starts.back() + element_count(matrix->tensor.shape()));
  for (size_t part = 0; part < kSampledRuns && !matrices.empty(); ++part) {
    // An irrational step keeps the sample from falling in with the layers.
    const auto real = static_cast<double>(part);
    const double share = (real + std::fmod(real * std::numbers::phi, 1)) / kSampledRuns;
    const auto place = static_cast<uint64_t>(share * static_cast<double>(starts.back()));
    const auto start = std::ranges::upper_bound(starts, place) - 1;
    const NamedTensor& matrix = *matrices.at(start - starts.begin());
    const JobData* codes = as_job_data(codes_of(matrix.tensor));
    if (codes != nullptr && codes->job().rounds() && !unchanged.contains(codes->traits().digest))
      runs.push_back(run_at(matrix, codes->job(), place - *start, number));
  }
}

StreamWork reading(const SampledRun& run, std::vector<DataPtr> data, std::function<void()> work) {
  std::erase(data, nullptr);
  const auto collect = [data](Needs& needs) {
    for (const DataPtr& each : data) each->collect(0, each->size(), needs);
  };
  return {run.name, run.before->size(), 3 * run.after->traits().grain, collect, std::move(work)};
}

// NVFP4's global scale would take a pass over whole weights, and hardly changes the error. The
// first row counts too, since it is encoded whenever that scale is read.
void fit_global_scales(std::vector<SampledRun>& runs, Engine& engine) {
  std::vector<StreamWork> work;
  for (SampledRun& run : runs) {
    if (run.job->reductions().empty()) continue;
    work.push_back(reading(run, {run.before, run.first_row}, [&run] {
      const std::string values = read_all(*run.before) + read_all(*run.first_row);
      run.largest = largest_magnitude(Dtype::F32, bytes_of(values));
    }));
  }
  run_stream_work("sampling", work, engine);
  std::map<const Reduction*, float> largest;
  for (const SampledRun& run : runs)
    for (const ReductionPtr& reduction : run.job->reductions())
      largest[reduction.get()] = std::max(largest[reduction.get()], run.largest);
  for (const auto& [reduction, value] : largest)
    reduction->set_value(std::as_bytes(std::span(&value, 1)));
}

void measure(SampledRun& run) {
  const auto before = read_elements<float>(*run.before), after = read_elements<float>(*run.after);
  const auto weights = run.importances ? read_elements<float>(*run.importances) : std::vector{1.F};
  // Only the errors are weighed, since the columns that matter most often have tiny values.
  const double mean =
      std::reduce(weights.begin(), weights.end(), 0.0) / static_cast<double>(weights.size());
  double errors = 0, squares = 0;
  for (size_t i = 0; i < before.size(); ++i) {
    const double value = before[i], error = value - after[i], weight = weights[i % weights.size()];
    errors += weight * error * error;
    squares += mean * value * value;
  }
  if (squares > 0) run.error_square = errors / squares;
}

}  // namespace

std::vector<double> sampled_errors(const std::vector<const View*>& views, const View& original,
                                   Engine& engine) {
  std::set<Digest> unchanged;
  for (const SharedTensor& each : original.tensors)
    unchanged.insert(codes_of(each->tensor).traits().digest);
  std::vector<SampledRun> runs;
  for (size_t view = 0; view < views.size(); ++view) add_runs(*views[view], view, unchanged, runs);
  fit_global_scales(runs, engine);

  std::vector<StreamWork> work;
  work.reserve(runs.size());
  for (SampledRun& run : runs)
    work.push_back(
        reading(run, {run.before, run.after, run.importances}, [&run] { measure(run); }));
  run_stream_work("measuring", work, engine);
  std::vector<double> errors(views.size());
  for (const SampledRun& run : runs) errors[run.view] += run.error_square / kSampledRuns;
  for (double& error : errors) error = std::sqrt(error);
  return errors;
}

}  // namespace graftfs
