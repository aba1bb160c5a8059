#include "overlay/model/merge/mean_rows.h"

#include "codec/arithmetic.h"

namespace graftfs {
namespace {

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
      return true;  // What is not finite stays so, until the mean is rounded.
    });
    return {sums.begin(), sums.end()};
  }

  uint64_t columns_;
};

}  // namespace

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
