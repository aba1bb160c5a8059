#include "overlay/tensor/permute_bands.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <optional>

#include "base/budget.h"
#include "base/buffer.h"
#include "base/lru.h"
#include "overlay/tensor/job.h"

namespace graftfs {
namespace {

// Numbered blocks of computed bytes that are read in many parts. Each is made once, by all the
// threads that need it together, and stays in memory until it is spent or its budget is full.
//
// Thread-safe. A thread waits only for shares that others are making, and those need only blocks of
// earlier steps, so no wait is circular.
class HeldBlocks {
 public:
  // Each kind has one budget for the whole process.
  enum class Kind : uint8_t { Bands, PermuteInputs };
  // Fills its own bytes of the block.
  using MakeShare = std::function<void(size_t share, Bytes block)>;

  explicit HeldBlocks(Kind kind) : kind_(kind) {}

  ~HeldBlocks() {
    for (const auto& [number, held] : blocks_)
      if (const auto block = held.lock()) made_blocks(kind_).erase(block.get());
  }

  std::shared_ptr<const Buffer> get(uint64_t number, uint64_t size, size_t shares,
                                    const MakeShare& make) {
    std::shared_ptr<Block> block;
    {
      const std::lock_guard lock(mutex_);
      if (!(block = blocks_[number].lock()))
        blocks_[number] = block = std::make_shared<Block>(size);
    }
    for (size_t share = 0; (share = block->started_shares++) < shares;) {
      std::optional<std::string> failure;
      try {
        make(share, block->buffer.bytes());
      } catch (const std::exception& error) {
        failure = describe(error);
        block->started_shares = shares;
        forget(number, block);
      }
      const std::lock_guard lock(block->mutex);
      if (failure) block->failure = failure;
      if (!failure && ++block->made_shares == shares)
        made_blocks(kind_).insert(block.get(), block, size);
      block->ended.notify_all();
    }
    std::unique_lock lock(block->mutex);
    block->ended.wait(lock, [&] { return block->made_shares == shares || block->failure; });
    if (block->failure) throw Error(*block->failure);
    made_blocks(kind_).find(block.get());
    return {block, &block->buffer};
  }

  // The block is released once the bytes spent add up to its size.
  void spend(uint64_t number, uint64_t bytes) {
    std::unique_lock lock(mutex_);
    const auto found = blocks_.find(number);
    const std::shared_ptr<Block> block = found == blocks_.end() ? nullptr : found->second.lock();
    lock.unlock();
    if (block && (block->spent_bytes += bytes) >= block->buffer.size()) forget(number, block);
  }

 private:
  struct Block {
    explicit Block(uint64_t size) : buffer(size) {}

    Buffer buffer;
    std::atomic<size_t> started_shares = 0;
    std::atomic<uint64_t> spent_bytes = 0;

    std::mutex mutex;
    std::condition_variable ended;
    size_t made_shares = 0;
    std::optional<std::string> failure;
  };

  // This owns the finished blocks. An unfinished block belongs to the threads that are making it.
  static Lru<const void*, Block>& made_blocks(Kind kind) {
    using Blocks = Lru<const void*, Block>;
    static Blocks &bands = *new Blocks(Budget::own().band_bytes),
                  &inputs = *new Blocks(Budget::own().permute_input_bytes);
    return kind == Kind::Bands ? bands : inputs;
  }

  void forget(uint64_t number, const std::shared_ptr<Block>& block) {
    made_blocks(kind_).erase(block.get());
    const std::lock_guard lock(mutex_);
    if (const auto found = blocks_.find(number);
        found != blocks_.end() && found->second.lock() == block)
      blocks_.erase(found);
  }

  const Kind kind_;
  std::mutex mutex_;  // Only for `blocks_`.
  std::map<uint64_t, std::weak_ptr<Block>> blocks_;
};

// The output is made in bands of this size. Each may need a piece of every input row.
constexpr uint64_t kPermuteBandBytes = 8 * kMiB;
// A smaller band is made again about as quickly as it is found.
constexpr uint64_t kLeastHeldBandBytes = 32 * kKiB;

uint64_t permute_unit_bytes(const CellOrder& order, uint64_t size) {
  const StridedAxis& axis = *std::ranges::find_if(
      order.axes, [](const StridedAxis& each) { return each.out_stride <= kPermuteBandBytes; });
  if (axis.in_stride == axis.out_stride && axis.extent * axis.out_stride == size)
    return axis.out_stride;
  return std::min(size, kPermuteBandBytes / axis.out_stride * axis.out_stride);
}

// Thread-safe.
struct Permutation {
  Permutation(DataPtr from, CellOrder cells)
      : input(std::move(from)),
        order(std::move(cells)),
        slab_bytes(order.axes[0].in_stride == order.axes[0].out_stride ? order.axes[0].out_stride
                                                                       : input->size()),
        band_bytes(permute_unit_bytes(order, input->size())),
        holds_input(input->traits().computed && band_bytes < slab_bytes &&
                    slab_bytes <= Budget::own().largest_permute_input) {}

  std::shared_ptr<const Buffer> input_slab(uint64_t number) {
    const uint64_t step = std::max(2 * kPermuteTileBytes, input->traits().grain);
    return slabs.get(number, slab_bytes, ceil_div(slab_bytes, step), [&](size_t share, Bytes slab) {
      const uint64_t start = share * step;
      input->read(number * slab_bytes + start,
                  slab.subspan(start, std::min(step, slab_bytes - start)));
    });
  }

  // Any bytes of the output, from bands that are made once for all such reads.
  void read(uint64_t offset, Bytes out);

  const DataPtr input;
  const CellOrder order;
  // Where the outer axis stays in place, each slab along it needs only its own part of the input.
  const uint64_t slab_bytes, band_bytes;
  // Every band would otherwise compute its whole slab of the input again.
  const bool holds_input;
  HeldBlocks bands{HeldBlocks::Kind::Bands}, slabs{HeldBlocks::Kind::PermuteInputs};
};

// Fills runs of the output, reading the input a tile at a time.
class BandGatherer {
 public:
  // It fills only one tile in every `shares`, so that threads can fill a run together.
  explicit BandGatherer(Permutation& permutation, size_t share = 0, size_t shares = 1)
      : permutation_(permutation),
        input_(*permutation.input),
        order_(permutation.order),
        span_(input_.as_span()),
        file_(span_ ? span_->file->local() : nullptr),
        max_gap_(std::max(kPermuteReadCost, permutation.holds_input ? 0 : input_.traits().grain)),
        tile_(std::min(input_.size(), std::clamp(std::max(max_gap_, order_.cell_bytes),
                                                 kPermuteTileBytes, kPermuteBandBytes))),
        share_(share),
        shares_(shares) {}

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
    if (tiles_++ % shares_ != share_) return;

    const uint64_t number = from / permutation_.slab_bytes;
    if (permutation_.holds_input) slab_ = permutation_.input_slab(number);
    read_runs(std::span(box).subspan(covered), from, tile_.bytes().first(size));
    copy_strided(std::move(packed), order_.cell_bytes, tile_.bytes(), out);
    uint64_t moved = order_.cell_bytes;
    for (const StridedAxis& axis : box) moved *= axis.extent;
    if (slab_) permutation_.slabs.spend(number, moved);
  }

  void read_runs(std::span<const StridedAxis> axes, uint64_t from, Bytes out) const {
    if (axes.empty()) return read_run(from, out);
    const StridedAxis outer = axes.back();
    const uint64_t share = out.size() / outer.extent;
    for (uint64_t i = 0; i < outer.extent; ++i)
      read_runs(axes.first(axes.size() - 1), from + i * outer.in_stride,
                out.subspan(i * share, share));
  }

  // Runs can be short, so a local file is checked for changes once a band and not once a read.
  void read_run(uint64_t from, Bytes out) const {
    if (!slab_)
      return file_ != nullptr ? file_->read(span_->offset + from, out) : input_.read(from, out);
    std::ranges::copy(slab_->bytes().subspan(from % slab_->size(), out.size()), out.begin());
  }

  Permutation& permutation_;
  const Data& input_;
  const CellOrder& order_;
  std::optional<SourceSpan> span_;
  const File* file_;
  uint64_t max_gap_;
  Buffer tile_;
  std::shared_ptr<const Buffer> slab_;
  size_t share_, shares_, tiles_ = 0;
};

// Unlike the job's units these bands never cross a slab, so they need no input but the read's own.
void Permutation::read(uint64_t offset, Bytes out) {
  while (!out.empty()) {
    const uint64_t start = offset - offset % slab_bytes % band_bytes;
    const uint64_t size = std::min(band_bytes, slab_bytes - start % slab_bytes);
    const uint64_t taken = std::min(out.size(), start + size - offset);
    if (taken == size) {
      BandGatherer(*this).fill(start, out.first(size));
    } else {
      const size_t shares = ceil_div(size, kPermuteTileBytes);
      const auto band = bands.get(start, size, shares, [&](size_t share, Bytes bytes) {
        BandGatherer(*this, share, shares).fill(start, bytes);
      });
      std::ranges::copy(band->bytes().subspan(offset - start, taken), out.begin());
      bands.spend(start, taken);
    }
    offset += taken;
    out = out.subspan(taken);
  }
}

}  // namespace

DataPtr permute_in_bands(const DataPtr& input, const CellOrder& order) {
  const auto permutation = std::make_shared<Permutation>(input, order);
  const uint64_t band_bytes = permutation->band_bytes;
  const auto kernel = [permutation](const Pass& pass) {
    BandGatherer(*permutation).fill(pass.first * permutation->band_bytes, pass.out[0]);
    return true;
  };
  JobSpec spec{.label = "permute",
               .definition = order.definition(),
               .units = ceil_div(input->size(), band_bytes),
               .inputs = {{input, 0, permutation->slab_bytes}},
               .outputs = {{input->size(), band_bytes}},
               .kernel = kernel};
  if (band_bytes >= kLeastHeldBandBytes)
    spec.read_output = std::bind_front(&Permutation::read, permutation);
  return make_job(std::move(spec))[0];
}

}  // namespace graftfs
