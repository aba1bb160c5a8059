#include "overlay/model/lora/merge.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <tuple>

#include "base/buffer.h"
#include "base/error.h"
#include "base/lru.h"
#include "codec/arithmetic.h"
#include "codec/lora.h"
#include "overlay/tensor/reduction.h"

namespace graftfs {
namespace {

// A or B of an adapter, seen as [rank, length] whichever way it is stored.
class LoraFactor {
 public:
  static LoraFactor of_a(const Tensor& a) { return {a, true}; }
  static LoraFactor of_b(const Tensor& b) { return {b, false}; }

  const DataPtr& data() const { return data_; }
  Dtype dtype() const { return dtype_; }
  uint64_t rank() const { return rank_; }
  uint64_t length() const { return length_; }

  // A band is a stretch of the length that fits easily in the CPU's cache.
  uint64_t band_length() const;

  // Reads [first, first + count) along the length, as [rank, count].
  std::vector<float> read(uint64_t first, uint64_t count) const;

  // Returns the band that starts at `first`. Every row of a weight needs every band of its right
  // factor, so the most recent ones stay in memory, within one budget for the process.
  std::shared_ptr<const PackedFactor> packed_band(uint64_t first) const;

 private:
  LoraFactor(const Tensor& tensor, bool rank_first);

  DataPtr data_;
  Dtype dtype_;
  bool rank_first_;
  uint64_t rank_, length_;
};

constexpr uint64_t kLoraBandBytes = 256 * kKiB;
// This is enough for a whole factor of rank 256 with 28,672 inputs.
constexpr uint64_t kRecentBandsBytes = 32 * kMiB;

// A band is identified by its data's digest, dtype, rank, axis order and first index.
using BandKey = std::tuple<Digest, Dtype, uint64_t, bool, uint64_t>;

// Reads elements [first, first + out.size()) of `data` as F32.
void read_widened(const Data& data, Dtype dtype, uint64_t first, std::span<float> out) {
  const unsigned width = dtype_width(dtype);
  Buffer stored(out.size() * width);
  data.read(first * width, stored.bytes());
  widen(dtype, stored.bytes(), out);
}

LoraFactor::LoraFactor(const Tensor& tensor, bool rank_first)
    : data_(tensor.data()),
      dtype_(tensor.dtype()),
      rank_first_(rank_first),
      rank_(tensor.shape()[rank_first ? 0 : 1]),
      length_(tensor.shape()[rank_first ? 1 : 0]) {}

uint64_t LoraFactor::band_length() const {
  const uint64_t panel_bytes = rank_ * PackedFactor::kPanelColumns * sizeof(float);
  return ceil_div(kLoraBandBytes, panel_bytes) * PackedFactor::kPanelColumns;
}

std::vector<float> LoraFactor::read(uint64_t first, uint64_t count) const {
  std::vector<float> values(rank_ * count);
  if (rank_first_) {
    for (uint64_t k = 0; k < rank_; ++k)
      read_widened(*data_, dtype_, k * length_ + first,
                   std::span(values).subspan(k * count, count));
    return values;
  }
  std::vector<float> stored(values.size());
  read_widened(*data_, dtype_, first * rank_, stored);
  for (uint64_t i = 0; i < count; ++i)
    for (uint64_t k = 0; k < rank_; ++k) values[k * count + i] = stored[i * rank_ + k];
  return values;
}

std::shared_ptr<const PackedFactor> LoraFactor::packed_band(uint64_t first) const {
  static Lru<BandKey, PackedFactor> recent(kRecentBandsBytes);
  const BandKey key{data_->traits().digest, dtype_, rank_, rank_first_, first};
  if (auto band = recent.find(key)) return band;
  // Two workers may both pack a band, since neither may wait for the other.
  const uint64_t count = std::min(band_length(), length_ - first);
  auto band = std::make_shared<const PackedFactor>(read(first, count), rank_);
  recent.insert(key, band, band->panels().size_bytes());
  return band;
}

constexpr uint64_t kMaxLoraColumns = uint64_t{1} << 20;
// DoRA works on F32 copies of about this many elements, or of one row.
constexpr uint64_t kDoraBlockElements = uint64_t{1} << 17;

// Computes weight + delta for any run of rows.
struct MergedRows {
  MergedRows(const Tensor& weight, const LoraDelta& delta)
      : dtype(weight.dtype()),
        left(delta.transposed ? LoraFactor::of_a(delta.a) : LoraFactor::of_b(delta.b)),
        right(delta.transposed ? LoraFactor::of_b(delta.b) : LoraFactor::of_a(delta.a)),
        scale(delta.scale),
        round_delta(delta.round_delta && !delta.magnitude),
        definition(fmt::format("v1 {} {} {} {}x{} rank {} scale {:a} transposed {} rounded {}",
                               dtype_name(dtype), dtype_name(left.dtype()),
                               dtype_name(right.dtype()), rows(), columns(), left.rank(), scale,
                               delta.transposed, round_delta)) {}

  uint64_t rows() const { return left.length(); }
  uint64_t columns() const { return right.length(); }
  uint64_t row_bytes() const { return columns() * dtype_width(dtype); }
  uint64_t block_rows() const { return ceil_div(kDoraBlockElements, columns()); }

  // `weight` holds whole rows, starting with row `first`.
  bool compute(uint64_t first, ConstBytes weight, Dtype out_dtype, Bytes out) const {
    const uint64_t count = weight.size() / row_bytes();
    for (uint64_t row = 0; row < count; row += left.band_length()) {
      const auto left_band = left.read(first + row, std::min(left.band_length(), count - row));
      for (uint64_t column = 0; column < columns(); column += right.band_length()) {
        const auto right_band = right.packed_band(column);
        const uint64_t corner = row * columns() + column;
        if (!add_low_rank({left_band, *right_band, scale, round_delta}, dtype,
                          weight.subspan(corner * dtype_width(dtype)), out_dtype,
                          out.subspan(corner * dtype_width(out_dtype)), columns()))
          return false;
      }
    }
    return true;
  }

  // Calls `visit(i, values)` with row `first + i` in F32, for each row of `weight` in order.
  bool visit_unrounded(uint64_t first, ConstBytes weight, const auto& visit) const {
    const uint64_t count = weight.size() / row_bytes();
    std::vector<float> block(std::min(block_rows(), count) * columns());
    for (uint64_t start = 0; start < count; start += block_rows()) {
      const uint64_t taken = std::min(block_rows(), count - start);
      if (!compute(first + start, weight.subspan(start * row_bytes(), taken * row_bytes()),
                   Dtype::F32, std::as_writable_bytes(std::span(block))))
        return false;
      for (uint64_t i = 0; i < taken; ++i)
        if (!visit(start + i, std::span(block).subspan(i * columns(), columns()))) return false;
    }
    return true;
  }

  Dtype dtype;
  LoraFactor left, right;
  float scale;
  bool round_delta;
  std::string definition;
};

using MergedRowsPtr = std::shared_ptr<const MergedRows>;

float dora_factor(float magnitude, double squares) {
  return magnitude / static_cast<float>(std::sqrt(squares));
}

// Each row is an output, so a pass finds its own norms.
void normalize_rows(JobSpec& spec, const MergedRowsPtr& merged, const Tensor& magnitude) {
  spec.inputs.push_back({magnitude.data(), dtype_width(magnitude.dtype())});
  spec.kernel = [merged, magnitude_dtype = magnitude.dtype()](const Pass& pass) {
    std::vector<float> magnitudes(pass.count);
    widen(magnitude_dtype, pass.in.back(), magnitudes);
    return merged->visit_unrounded(pass.first, pass.in[0], [&](uint64_t i, std::span<float> row) {
      const float factor = dora_factor(magnitudes[i], sum_of_squares(row));
      const WeightedTerm term{Dtype::F32, std::as_bytes(row), factor};
      return weighted_sum({&term, 1}, merged->dtype,
                          pass.out[0].subspan(i * merged->row_bytes(), merged->row_bytes()));
    });
  };
}

// Computes each column's factor as F32. All are NaN if the merge is not finite, failing the job. A
// summary is the merged rows themselves, since adding up partial sums would round differently.
class ColumnFactors final : public Reduction {
 public:
  ColumnFactors(const JobSpec& spec, const MergedRowsPtr& merged, const Tensor& magnitude)
      : Reduction("dora columns " + spec.definition,
                  {{spec.inputs[0].data, part_bytes(*merged, *spec.inputs[0].data)},
                   {merged->left.data(), 0},
                   {merged->right.data(), 0},
                   {magnitude.data(), 0}},
                  merged->columns() * sizeof(float)),
        merged_(merged),
        magnitude_(magnitude) {}

  void combine(Totals& squares, const Summary& rows) const override {
    squares.resize(merged_->columns());
    if (rows.empty()) std::ranges::fill(squares, NAN);
    for (size_t start = 0; start < rows.size(); start += squares.size())
      add_squares(std::span(rows).subspan(start, squares.size()), squares);
  }

  std::vector<float> conclude(const Totals& squares) const override {
    std::vector<float> factors(squares.size());
    read_widened(*magnitude_.data(), magnitude_.dtype(), 0, factors);
    for (size_t i = 0; i < factors.size(); ++i) factors[i] = dora_factor(factors[i], squares[i]);
    return factors;
  }

 private:
  static uint64_t part_bytes(const MergedRows& merged, const Data& weight) {
    return std::max(merged.block_rows(), weight.traits().grain / merged.row_bytes()) *
           merged.row_bytes();
  }

  Summary summarize_range(const Data& weight, ByteRange range) const override {
    Buffer stored(range.length);
    weight.read(range.offset, stored.bytes());
    Summary rows(range.length / dtype_width(merged_->dtype));
    if (!merged_->compute(range.offset / merged_->row_bytes(), stored.bytes(), Dtype::F32,
                          std::as_writable_bytes(std::span(rows))))
      rows.clear();
    return rows;
  }

  MergedRowsPtr merged_;
  Tensor magnitude_;
};

// Each column is an output, so its norm takes a pass over the whole weight.
void normalize_columns(JobSpec& spec, const MergedRowsPtr& merged, const Tensor& magnitude) {
  spec.reductions.push_back(std::make_shared<ColumnFactors>(spec, merged, magnitude));
  spec.kernel = [merged](const Pass& pass) {
    std::vector<float> factors(merged->columns());
    widen(Dtype::F32, pass.job.reductions()[0]->value(), factors);
    return merged->visit_unrounded(pass.first, pass.in[0], [&](uint64_t i, std::span<float> row) {
      multiply_each(row, factors);
      return narrow(row, merged->dtype,
                    pass.out[0].subspan(i * merged->row_bytes(), merged->row_bytes()));
    });
  };
}

}  // namespace

Tensor merge_lora_weight(const Tensor& weight, const LoraDelta& delta) {
  if (weight.data()->size() == 0) return weight;
  if (weight.shape()[1] > kMaxLoraColumns)
    fail("an adapter merges into rows of at most {} values, not {}", kMaxLoraColumns,
         weight.shape()[1]);
  const auto merged = std::make_shared<const MergedRows>(weight, delta);
  JobSpec spec{
      .label = delta.magnitude ? "dora" : "lora",
      .definition = merged->definition,
      .units = merged->rows(),
      .inputs = {{weight.data(), merged->row_bytes()}, {delta.a.data(), 0}, {delta.b.data(), 0}},
      .outputs = {{weight.data()->size(), merged->row_bytes()}}};
  if (delta.magnitude) {
    spec.definition += fmt::format(" magnitude {}", dtype_name(delta.magnitude->dtype()));
    (delta.transposed ? normalize_columns : normalize_rows)(spec, merged, *delta.magnitude);
  } else {
    spec.kernel = [merged](const Pass& pass) {
      return merged->compute(pass.first, pass.in[0], merged->dtype, pass.out[0]);
    };
  }
  return {weight.dtype(), weight.shape(), make_job(std::move(spec))[0]};
}

Tensor merge_lora_bias(const Tensor& bias, const Tensor& change, float scale) {
  const Dtype dtype = bias.dtype(), change_dtype = change.dtype();
  const auto kernel = [=](const Pass& pass) {
    const std::array terms = {WeightedTerm{dtype, pass.in[0], 1},
                              WeightedTerm{change_dtype, pass.in[1], scale}};
    return weighted_sum(terms, dtype, pass.out[0]);
  };
  JobSpec spec{
      .label = "lora bias",
      .definition =
          fmt::format("v1 {} {} {:a}", dtype_name(dtype), dtype_name(change_dtype), scale),
      .units = element_count(bias.shape()),
      .inputs = {{bias.data(), dtype_width(dtype)}, {change.data(), dtype_width(change_dtype)}},
      .outputs = {{bias.data()->size(), dtype_width(dtype)}},
      .kernel = kernel};
  return {dtype, bias.shape(), make_job(std::move(spec))[0]};
}

}  // namespace graftfs
