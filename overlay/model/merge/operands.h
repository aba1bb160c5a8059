#pragma once

// Jobs and reductions that read the same elements of several models.

#include "codec/merge.h"
#include "overlay/tensor/reduction.h"

namespace graftfs {

// These are whole tensors. A kernel sees a run of each, as Operands.
struct TensorOperands {
  Dtype dtype;
  DataPtr base;  // May be null.
  std::vector<DataPtr> models;

  uint64_t count() const { return models.front()->size() / dtype_width(dtype); }
};

struct OperandJob {
  std::string label, definition;  // As in JobSpec.
  // `first` is the index of the first element. Returns false if a value is not finite.
  std::function<bool(const Operands& operands, uint64_t first, Bytes out)> kernel;
  std::vector<ReductionPtr> reductions = {};
  uint64_t unit = 1;  // The kernel gets multiples of this many elements.
};

DataPtr make_job(const TensorOperands& tensors, OperandJob job);

// Returns base + the sum of each factor times its model's offset, or an input if it equals that.
DataPtr with_offsets(std::string label, TensorOperands tensors, const std::vector<double>& factors);

// Gives `by_rows` the tensors with `axis` moved last, and moves it back in the result.
DataPtr along_axis(TensorOperands tensors, const Shape& shape, size_t axis,
                   const std::function<DataPtr(const TensorOperands&, const Shape&)>& by_rows);

class OperandReduction : public Reduction {
 protected:
  // A strip is a fixed run of whole units, so that no sum depends on how the inputs are read.
  static constexpr uint64_t kStripElements = 16 * kTileElements;

  OperandReduction(std::string_view definition, TensorOperands tensors, uint64_t size,
                   std::vector<ReductionPtr> earlier = {}, uint64_t unit = 1);

  const TensorOperands& tensors() const { return tensors_; }

  // Calls `visit` for each strip of a range that starts at one.
  void each_strip(ByteRange range,
                  const std::function<bool(const Operands&, uint64_t first)>& visit) const;

  // Adds `next` to `totals`, element by element.
  void combine(Totals& totals, const Summary& next) const override;

 private:
  TensorOperands tensors_;
  uint64_t strip_bytes_;
};

std::vector<float> floats_of(const Reduction& reduction);

// Returns `count` rows, each the mean of the rows of `table`.
DataPtr mean_rows(Dtype dtype, const DataPtr& table, uint64_t row_bytes, uint64_t count,
                  ReductionPool& pool);

}  // namespace graftfs
