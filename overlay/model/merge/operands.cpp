#include "overlay/model/merge/operands.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "base/buffer.h"
#include "base/error.h"
#include "codec/arithmetic.h"
#include "overlay/tensor/reshape.h"

namespace graftfs {
namespace {

// A part is large enough that its histogram costs little beside its elements.
constexpr uint64_t kPartElements = 2 * kMiB;
constexpr uint64_t kLeastReadBytes = 128 * kKiB;

// The base comes last.
std::vector<JobInput> inputs_of(const TensorOperands& tensors, uint64_t unit_bytes) {
  std::vector<JobInput> inputs;
  inputs.reserve(tensors.models.size() + 1);
  for (const DataPtr& model : tensors.models) inputs.push_back({model, unit_bytes});
  if (tensors.base) inputs.push_back({tensors.base, unit_bytes});
  return inputs;
}

Operands operands_in(Dtype dtype, std::span<const ConstBytes> inputs, size_t models) {
  return {dtype, models < inputs.size() ? inputs.back() : ConstBytes(), inputs.first(models)};
}

std::string operands_definition(const TensorOperands& tensors) {
  return fmt::format("{} {}", dtype_name(tensors.dtype), tensors.models.size());
}

std::vector<JobInput> parts_of(const TensorOperands& tensors, uint64_t strip) {
  std::vector<JobInput> inputs = inputs_of(tensors, 0);
  for (JobInput& input : inputs) input.slab_bytes = 1;
  inputs.front().unit_bytes = round_up(kPartElements, strip) * dtype_width(tensors.dtype);
  return inputs;
}

class MeanRow final : public OperandReduction {
 public:
  MeanRow(const TensorOperands& table, uint64_t columns)
      : OperandReduction("mean row 1", table, columns * sizeof(float), {}, columns),
        columns_(columns) {}

  std::vector<float> conclude(const Totals& sums) const override {
    const uint64_t rows = tensors().count() / columns_;
    std::vector<float> means(columns_);
    for (size_t i = 0; i < columns_; ++i)
      means[i] = static_cast<float>(sums[i] / static_cast<double>(rows));
    return means;
  }

 private:
  Summary summarize_range(const Data& /*input*/, ByteRange range) const override {
    std::vector<double> sums(columns_);
    std::vector<float> values;
    each_strip(range, [&](const Operands& strip, uint64_t /*first*/) {
      values.resize(strip.count());
      widen(strip.dtype, strip.models[0], values);
      for (size_t start = 0; start < values.size(); start += columns_)
        for (size_t i = 0; i < columns_; ++i) sums[i] += values[start + i];
      return true;  // A NaN or infinity carries through, and fails when the mean is rounded.
    });
    return {sums.begin(), sums.end()};
  }

  uint64_t columns_;
};

}  // namespace

DataPtr make_job(const TensorOperands& tensors, OperandJob job) {
  const uint64_t unit_bytes = job.unit * dtype_width(tensors.dtype);
  return make_job({
      .label = std::move(job.label),
      .definition = fmt::format("{} {}", job.definition, operands_definition(tensors)),
      .units = tensors.count() / job.unit,
      .inputs = inputs_of(tensors, unit_bytes),
      .outputs = {{tensors.models.front()->size(), unit_bytes}},
      .kernel =
          [kernel = std::move(job.kernel), dtype = tensors.dtype, models = tensors.models.size(),
           unit = job.unit](const Pass& pass) {
            return kernel(operands_in(dtype, pass.in, models), pass.first * unit, pass.out[0]);
          },
      .reductions = std::move(job.reductions),
  })[0];
}

DataPtr with_offsets(std::string label, TensorOperands tensors,
                     const std::vector<double>& factors) {
  std::vector<float> used;
  const std::vector<DataPtr> models = std::exchange(tensors.models, {});
  for (size_t i = 0; i < models.size(); ++i) {
    if (factors[i] == 0) continue;
    tensors.models.push_back(models[i]);
    used.push_back(static_cast<float>(factors[i]));
  }
  if (used.empty()) return tensors.base ? tensors.base : zero_data(models.front()->size());
  if (used == std::vector{1.0F}) return tensors.models.front();
  return make_job(tensors, {std::move(label), fmt::format("offsets 1 {:a}", fmt::join(used, " ")),
                            [used](const Operands& operands, uint64_t /*first*/, Bytes out) {
                              return add_offsets(operands, used, out);
                            }});
}

DataPtr along_axis(TensorOperands tensors, const Shape& shape, size_t axis,
                   const std::function<DataPtr(const TensorOperands&, const Shape&)>& by_rows) {
  uint64_t before = 1;
  for (size_t i = 0; i < axis; ++i) before *= shape[i];
  const uint64_t after = tensors.count() / before / shape[axis];
  const Shape upright{before, shape[axis], after}, turned{before, after, shape[axis]};
  const auto turn = [dtype = tensors.dtype](const DataPtr& data, const Shape& sides) {
    return permute(Tensor(dtype, sides, data), {0, 2, 1}).data();
  };
  if (tensors.base) tensors.base = turn(tensors.base, upright);
  for (DataPtr& model : tensors.models) model = turn(model, upright);
  return turn(by_rows(tensors, turned), turned);
}

OperandReduction::OperandReduction(std::string_view definition, TensorOperands tensors,
                                   uint64_t size, std::vector<ReductionPtr> earlier, uint64_t unit)
    : Reduction(fmt::format("{} {} {}", definition, operands_definition(tensors), unit),
                parts_of(tensors, round_up(kStripElements, unit)), size, std::move(earlier)),
      tensors_(std::move(tensors)),
      strip_bytes_(round_up(kStripElements, unit) * dtype_width(tensors_.dtype)) {}

void OperandReduction::each_strip(
    ByteRange range, const std::function<bool(const Operands&, uint64_t)>& visit) const {
  uint64_t grain = kLeastReadBytes;
  for (const JobInput& input : inputs()) grain = std::max(grain, input.data->traits().grain);
  const uint64_t step = std::min(round_up(grain, strip_bytes_), range.length);
  Buffer buffer(step * inputs().size());
  std::vector<ConstBytes> strips(inputs().size());
  for (uint64_t offset = range.offset; offset < end_of(range); offset += step) {
    const uint64_t length = std::min(step, end_of(range) - offset);
    for (size_t i = 0; i < strips.size(); ++i)
      inputs()[i].data->read(offset, buffer.bytes().subspan(i * step, length));
    for (uint64_t done = 0; done < length; done += strip_bytes_) {
      for (size_t i = 0; i < strips.size(); ++i)
        strips[i] = buffer.bytes().subspan(i * step + done, std::min(strip_bytes_, length - done));
      if (visit(operands_in(tensors_.dtype, strips, tensors_.models.size()),
                (offset + done) / dtype_width(tensors_.dtype)))
        continue;
      std::vector<const Data*> all;
      for (const JobInput& input : inputs()) all.push_back(input.data.get());
      fail("NaN, infinity or overflow in {}", origin_of("merge", all));
    }
  }
}

void OperandReduction::combine(Totals& totals, const Summary& next) const {
  totals.resize(std::max(totals.size(), next.size()));
  for (size_t i = 0; i < next.size(); ++i) totals[i] += next[i];
}

std::vector<float> floats_of(const Reduction& reduction) {
  std::vector<float> floats(reduction.traits().size / sizeof(float));
  std::memcpy(floats.data(), reduction.value().data(), reduction.traits().size);
  return floats;
}

DataPtr mean_rows(Dtype dtype, const DataPtr& table, uint64_t row_bytes, uint64_t count,
                  ReductionPool& pool) {
  if (count == 0) return zero_data(0);
  const ReductionPtr mean =
      pool.make<MeanRow>(TensorOperands{dtype, nullptr, {table}}, row_bytes / dtype_width(dtype));
  const DataPtr row = make_job({
      .label = "mean row",
      .definition = "1",
      .units = 1,
      .inputs = {},
      .outputs = {{row_bytes, row_bytes}},
      .kernel = [=](const Pass& pass) { return narrow(floats_of(*mean), dtype, pass.out[0]); },
      .reductions = {mean},
  })[0];
  return weave(count, {{row, 0, row_bytes, 0}});
}

}  // namespace graftfs
