#include <fmt/format.h>

#include <algorithm>
#include <memory>
#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/buffer.h"
#include "base/error.h"
#include "codec/strided.h"
#include "overlay/tensor/job.h"
#include "overlay/tensor/reshape.h"

namespace graftfs {
namespace {

// The output is made in bands of this size. Each may need a piece of every input row.
constexpr uint64_t kPermuteBandBytes = 8 * kMiB;
// The input that is held at a time.
constexpr uint64_t kPermuteTileBytes = 1 * kMiB;
// Reading this many bytes more costs about as much as one more read.
constexpr uint64_t kPermuteReadCost = 4 * kKiB;

// A permutation in its simplest form: no axis has size 1, axes that stay neighbours are one,
// and those that stay last are part of the cell.
struct CellOrder {
  uint64_t cell_bytes;
  std::vector<StridedAxis> axes;  // In the output's order. Empty if no byte moves.

  uint64_t input_offset(uint64_t output_offset) const {
    uint64_t offset = output_offset % cell_bytes;
    for (const StridedAxis& axis : axes)
      offset += output_offset / axis.out_stride % axis.extent * axis.in_stride;
    return offset;
  }

  std::string definition() const {
    std::string text = fmt::format("permute 1 cell {}", cell_bytes);
    for (const StridedAxis& axis : axes) text += fmt::format(" {}x{}", axis.extent, axis.in_stride);
    return text;
  }
};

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

// Fills runs of the output, reading the input a tile at a time.
class BandGatherer {
 public:
  BandGatherer(const Data& input, const CellOrder& order)
      : input_(input),
        order_(order),
        span_(input.as_span()),
        file_(span_ ? span_->file->local() : nullptr),
        max_gap_(std::max(kPermuteReadCost, input.traits().grain)),
        tile_(std::min(input.size(), std::clamp(std::max(max_gap_, order.cell_bytes),
                                                kPermuteTileBytes, kPermuteBandBytes))) {}

  // `offset` and the size of `out` are whole cells.
  void fill(uint64_t offset, Bytes out) {
    while (!out.empty()) {
      // The largest box of the output that starts here and fits.
      const auto first = std::ranges::find_if(order_.axes, [&](const StridedAxis& axis) {
        return offset % axis.out_stride == 0 && axis.out_stride <= out.size();
      });
      std::vector<StridedAxis> box(first, order_.axes.end());
      const uint64_t stride = first->out_stride;
      box[0].extent =
          std::min(out.size() / stride, first->extent - offset / stride % first->extent);
      const uint64_t length = box[0].extent * stride;

      std::ranges::sort(box, {}, &StridedAxis::in_stride);
      gather(std::move(box), order_.input_offset(offset), out);
      offset += length;
      out = out.subspan(length);
    }
    if (file_ != nullptr) span_->file->check_unchanged();
  }

 private:
  // `box` has the input's innermost axis first, and starts at `from` in the input.
  void gather(std::vector<StridedAxis> box, uint64_t from, Bytes out) {
    std::erase_if(box, [](const StridedAxis& axis) { return axis.extent == 1; });
    // One read covers the inner axes, gaps included, for as long as the gaps are small.
    size_t covered = 0;
    uint64_t run = order_.cell_bytes;
    for (; covered < box.size() && box[covered].in_stride - run <= max_gap_; ++covered)
      run += (box[covered].extent - 1) * box[covered].in_stride;

    std::vector<StridedAxis> packed = box;
    uint64_t size = run;
    for (size_t axis = covered; axis < box.size(); size *= box[axis++].extent)
      packed[axis].in_stride = size;

    if (size > tile_.size()) {
      const StridedAxis outer = box.back();
      const uint64_t half = outer.extent / 2;
      box.back().extent = half;
      gather(box, from, out);
      box.back().extent = outer.extent - half;
      return gather(box, from + half * outer.in_stride, out.subspan(half * outer.out_stride));
    }
    read_runs(std::span(box).subspan(covered), from, tile_.bytes().first(size));
    copy_strided(std::move(packed), order_.cell_bytes, tile_.bytes(), out);
  }

  void read_runs(std::span<const StridedAxis> axes, uint64_t from, Bytes out) const {
    // Runs can be short, so a local file is checked for changes once a band and not once a read.
    if (axes.empty())
      return file_ != nullptr ? file_->read(span_->offset + from, out) : input_.read(from, out);
    const StridedAxis outer = axes.back();
    const uint64_t share = out.size() / outer.extent;
    for (uint64_t i = 0; i < outer.extent; ++i)
      read_runs(axes.first(axes.size() - 1), from + i * outer.in_stride,
                out.subspan(i * share, share));
  }

  const Data& input_;
  const CellOrder& order_;
  std::optional<SourceSpan> span_;
  const File* file_;
  uint64_t max_gap_;
  Buffer tile_;
};

uint64_t permute_unit_bytes(const CellOrder& order, uint64_t size) {
  const StridedAxis& axis = *std::ranges::find_if(
      order.axes, [](const StridedAxis& each) { return each.out_stride <= kPermuteBandBytes; });
  // Where the outer axis stays in place, each slab along it needs only its own part of the input.
  if (axis.in_stride == axis.out_stride && axis.extent * axis.out_stride == size)
    return axis.out_stride;
  return std::min(size, kPermuteBandBytes / axis.out_stride * axis.out_stride);
}

DataPtr permute_in_bands(const DataPtr& input, const CellOrder& order) {
  const uint64_t unit_bytes = permute_unit_bytes(order, input->size());
  const StridedAxis& outer = order.axes.front();
  const uint64_t slab_bytes = outer.in_stride == outer.out_stride ? outer.out_stride : 0;
  const auto kernel = [order, unit_bytes](const Pass& pass) {
    BandGatherer(*pass.spec.inputs[0].data, order).fill(pass.first * unit_bytes, pass.out[0]);
    return true;
  };
  return make_job({.label = "permute",
                   .definition = order.definition(),
                   .units = ceil_div(input->size(), unit_bytes),
                   .inputs = {{input, 0, slab_bytes}},
                   .outputs = {{input->size(), unit_bytes}},
                   .kernel = kernel})[0];
}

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
