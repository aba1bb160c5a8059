#include "overlay/tensor/strided_view.h"

#include <algorithm>
#include <numeric>

#include "base/buffer.h"
#include "overlay/tensor/permute_bands.h"
#include "overlay/tensor/reshape.h"

namespace graftfs {
namespace {

// Cells that lie in their input with gaps, overlaps or repeats, the widest stride first.
class GatheredCells final : public Data {
 public:
  GatheredCells(DataPtr input, CellOrder order, uint64_t bytes)
      : Data(describe(*input, order, bytes)), input_(std::move(input)), order_(std::move(order)) {}

  // Cells that lie close together are taken from one read.
  void read(uint64_t offset, Bytes out) const override {
    std::vector<ByteRange> cells;
    while (!out.empty()) {
      uint64_t low = order_.input_offset(offset), high = low, taken = 0;
      for (cells.clear(); taken < out.size() && cells.size() < kMostCells;) {
        const ByteRange cell{
            order_.input_offset(offset + taken),
            std::min(out.size() - taken, order_.cell_bytes - (offset + taken) % order_.cell_bytes)};
        if (taken > 0 &&
            (cell.offset > high + kPermuteReadCost ||
             std::max(high, end_of(cell)) - std::min(low, cell.offset) > kPermuteTileBytes))
          break;
        low = std::min(low, cell.offset);
        high = std::max(high, end_of(cell));
        taken += cells.emplace_back(cell).length;
      }
      copy_cells(cells, {low, high - low}, out.first(taken));
      offset += taken;
      out = out.subspan(taken);
    }
  }

  void collect(uint64_t offset, uint64_t length, Needs& needs) const override {
    if (length == 0) return;
    const StridedAxis& outer = order_.axes.front();
    const uint64_t before = offset / outer.out_stride * outer.in_stride;
    const uint64_t after =
        (outer.extent - 1 - (offset + length - 1) / outer.out_stride) * outer.in_stride;
    input_->collect(before, input_->size() - before - after, needs);
  }

  std::string origin() const override { return origin_of("gather", {input_.get()}); }

 private:
  static constexpr size_t kMostCells = 16384;

  static Traits describe(const Data& input, const CellOrder& order, uint64_t bytes) {
    Traits traits;
    traits.inherit(input.traits());
    traits.size = bytes;
    traits.digest =
        Hasher().add("gathered").add(order.definition()).add(input.traits().digest).finish();
    return traits;
  }

  void copy_cells(const std::vector<ByteRange>& cells, ByteRange window, Bytes out) const {
    if (cells.size() == 1) return input_->read(window.offset, out);
    Buffer held(window.length);
    input_->read(window.offset, held.bytes());
    for (auto next = out.begin(); const ByteRange& cell : cells)
      next = std::ranges::copy(held.bytes().subspan(cell.offset - window.offset, cell.length), next)
                 .out;
  }

  DataPtr input_;
  CellOrder order_;
};

// Gathers the elements without gaps, in the order given.
DataPtr packed(Dtype dtype, const Shape& shape, const Shape& strides, DataPtr data) {
  const uint64_t width = dtype_width(dtype);
  CellOrder order{width, {}};
  uint64_t bytes = width;
  for (size_t axis = shape.size(); axis-- > 0; bytes *= shape[axis]) {
    if (shape[axis] == 1) continue;
    if (order.axes.empty() && strides[axis] * width == order.cell_bytes)
      order.cell_bytes *= shape[axis];
    else
      order.axes.insert(order.axes.begin(), {shape[axis], strides[axis] * width, bytes});
  }
  if (order.axes.empty()) return data;
  return std::make_shared<GatheredCells>(std::move(data), std::move(order), bytes);
}

}  // namespace

Tensor strided_view(Dtype dtype, const Shape& shape, const Shape& strides, DataPtr data) {
  if (byte_size(dtype, shape) == 0) return {dtype, shape, std::move(data)};
  // An axis that only repeats stays where it is. The others are read in the order in which they
  // lie, and then permuted.
  std::vector<size_t> moving, order(shape.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::copy_if(order, std::back_inserter(moving),
                       [&](size_t axis) { return shape[axis] > 1 && strides[axis] > 0; });
  std::vector<size_t> widest_first = moving;
  std::ranges::stable_sort(widest_first, std::greater(),
                           [&](size_t axis) { return strides[axis]; });
  for (size_t i = 0; i < moving.size(); ++i) order[moving[i]] = widest_first[i];

  Shape lying_shape, lying_strides;
  std::vector<size_t> back(shape.size());
  for (const size_t axis : order) {
    back[axis] = lying_shape.size();
    lying_shape.push_back(shape[axis]);
    lying_strides.push_back(strides[axis]);
  }
  return permute({dtype, lying_shape, packed(dtype, lying_shape, lying_strides, std::move(data))},
                 back);
}

}  // namespace graftfs
