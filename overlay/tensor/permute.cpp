#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "overlay/tensor/permute_bands.h"
#include "overlay/tensor/reshape.h"

namespace graftfs {
namespace {

CellOrder simplify_permutation(Dtype dtype, const Shape& shape, const std::vector<size_t>& order) {
  Shape bit_strides(shape.size());
  uint64_t bits = dtype_bits(dtype);
  for (size_t axis = shape.size(); axis-- > 0; bits *= shape[axis]) bit_strides[axis] = bits;

  std::vector<StridedAxis> axes;
  for (const size_t axis : order) {
    if (shape[axis] == 1) continue;
    if (!axes.empty() && axes.back().in_stride == shape[axis] * bit_strides[axis])
      axes.back() = {axes.back().extent * shape[axis], bit_strides[axis], 0};
    else
      axes.push_back({shape[axis], bit_strides[axis], 0});
  }
  uint64_t cell_bits = dtype_bits(dtype);
  if (!axes.empty() && axes.back().in_stride == cell_bits) {
    cell_bits *= axes.back().extent;
    axes.pop_back();
  }
  if (cell_bits % 8 != 0)
    fail(
        "this order would separate the {} elements that share a byte; leave the last axis in place",
        dtype_name(dtype));

  uint64_t stride = cell_bits / 8;
  for (size_t axis = axes.size(); axis-- > 0; stride *= axes[axis].extent) {
    axes[axis].in_stride /= 8;
    axes[axis].out_stride = stride;
  }
  return {cell_bits / 8, std::move(axes)};
}

// Cells so long that reading each from its place is as good as any copy.
class ReorderedCells final : public Data {
 public:
  ReorderedCells(DataPtr input, CellOrder order)
      : Data(describe(*input, order)), input_(std::move(input)), order_(std::move(order)) {}

  void read(uint64_t offset, Bytes out) const override {
    for_each_run(offset, out.size(), [&](uint64_t from, uint64_t done, uint64_t length) {
      input_->read(from, out.subspan(done, length));
    });
  }

  void collect(uint64_t offset, uint64_t length, Needs& needs) const override {
    // A list of the cells of a large range would itself be large.
    if (length == size() || length / order_.cell_bytes > kMaxListedCells)
      return input_->collect(0, size(), needs);
    for_each_run(offset, length,
                 [&](uint64_t from, uint64_t, uint64_t run) { input_->collect(from, run, needs); });
  }

  std::string origin() const override { return origin_of("permute", {input_.get()}); }

 private:
  static constexpr uint64_t kMaxListedCells = 16384;

  uint64_t terms_in_part(ByteRange range) const override {
    uint64_t terms = 1;
    if (range.length / order_.cell_bytes > kMaxListedCells) return traits().terms;
    for_each_run(range.offset, range.length, [&](uint64_t from, uint64_t, uint64_t run) {
      terms += input_->terms_in({from, run});
    });
    return terms;
  }

  static Traits describe(const Data& input, const CellOrder& order) {
    Traits traits;
    traits.inherit(input.traits());
    traits.size = input.size();
    traits.digest = Hasher().add(order.definition()).add(input.traits().digest).finish();
    return traits;
  }

  void for_each_run(uint64_t offset, uint64_t length, const auto& visit) const {
    for (uint64_t done = 0, run = 0; done < length; done += run) {
      run = std::min(length - done, order_.cell_bytes - (offset + done) % order_.cell_bytes);
      visit(order_.input_offset(offset + done), done, run);
    }
  }

  DataPtr input_;
  CellOrder order_;
};

}  // namespace

Tensor permute(const Tensor& tensor, const std::vector<size_t>& axes) {
  const DataPtr& input = tensor.data();
  std::vector<size_t> all(tensor.shape().size());
  std::iota(all.begin(), all.end(), 0);
  if (!std::ranges::is_permutation(axes, all))
    fail("axes [{}] must name each axis of shape {} once", fmt::join(axes, ", "),
         shape_text(tensor.shape()));
  Shape shape;
  for (const size_t axis : axes) shape.push_back(tensor.shape()[axis]);
  if (input->size() == 0) return reshape(tensor, std::move(shape));

  CellOrder order = simplify_permutation(tensor.dtype(), tensor.shape(), axes);
  if (order.axes.empty()) return reshape(tensor, std::move(shape));
  const uint64_t long_run = std::clamp(input->traits().grain, kPermuteReadCost, kPermuteTileBytes);
  DataPtr data = order.cell_bytes >= long_run
                     ? std::make_shared<ReorderedCells>(input, std::move(order))
                     : permute_in_bands(input, order);
  return {tensor.dtype(), std::move(shape), std::move(data)};
}

}  // namespace graftfs
