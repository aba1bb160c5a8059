#include "overlay/model/merge/sparsifier.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "overlay/model/merge/threshold.h"

namespace graftfs {
namespace {

// Orders entries by their upper halves, with a histogram for each byte in which those differ.
// Equal ones keep their order.
void order_by_histograms(std::vector<uint64_t>& entries, std::vector<uint64_t>& scratch) {
  uint64_t differing = 0;
  for (const uint64_t entry : entries) differing |= entry ^ entries.front();
  for (int shift = 32; shift < 64; shift += 8) {
    if ((differing >> shift & 0xFF) == 0) continue;
    std::array<uint32_t, 256> places{};
    for (const uint64_t entry : entries) ++places[entry >> shift & 0xFF];
    std::exclusive_scan(places.begin(), places.end(), places.begin(), 0U);
    for (const uint64_t entry : entries) scratch[places[entry >> shift & 0xFF]++] = entry;
    entries.swap(scratch);
  }
}

}  // namespace

Sparsifier::Sparsifier(Sparsity sparsity, const MergeInputs& inputs, size_t model) {
  const MergeValues& values = inputs.per_model[model];
  const double density = std::max(values.at("density"), 0.0);
  if (sparsity == Sparsity::None || density >= 1) return;
  const TensorOperands vector{
      inputs.tensors.dtype, inputs.tensors.base, {inputs.tensors.models[model]}};
  const uint64_t count = vector.count();
  const auto share = [&](double part) {
    return static_cast<uint64_t>(std::clamp(part, 0.0, 1.0) * static_cast<double>(count));
  };
  const auto add_cut = [&](uint64_t first, Order order, Drop drop) {
    cuts_.emplace_back(cut_after(first, order, vector, inputs.reductions), drop);
    definition_ += fmt::format("cut {} ", static_cast<int>(drop));
  };

  if (density == 0 || (sparsity == Sparsity::Outliers && share(density) == 0)) {
    chance_ = 0;
  } else if (sparsity == Sparsity::Magnitude) {
    add_cut(std::max<uint64_t>(1, share(density)), Order::Largest, Drop::SmallerAndLast);
  } else if (sparsity == Sparsity::Outliers) {
    const uint64_t kept = share(density);
    const uint64_t smallest = count - std::min(count, kept + share(values.at("gamma")));
    if (smallest > 0) add_cut(smallest, Order::Smallest, Drop::SmallerAndFirst);
    if (smallest + kept < count) add_cut(smallest + kept, Order::Smallest, Drop::LargerAndLast);
  } else {
    chance_ = density;
    const uint64_t bits = leading_bits(Hasher().add(inputs.random_stream).add(model).finish());
    key_ = {static_cast<uint32_t>(bits), static_cast<uint32_t>(bits >> 32)};
  }
  if (sparsity == Sparsity::RandomByRank && density > 0) {
    spread_ = values.at("epsilon");
    if (density + spread_ >= 1 || density - spread_ <= 0)
      fail("density {:.4g} and epsilon {:.4g} give a chance outside 0 to 1; make epsilon smaller",
           density, spread_);
    row_ = inputs.shape.empty() ? 1 : inputs.shape.back();
  }
  if (chance_)
    definition_ =
        fmt::format("random {:a} {:a} {} {} {}", *chance_, spread_, row_, key_[0], key_[1]);
}

std::vector<ReductionPtr> Sparsifier::reductions() const {
  std::vector<ReductionPtr> all;
  all.reserve(cuts_.size());
  for (const auto& [cut, drop] : cuts_) all.push_back(cut);
  return all;
}

std::vector<Tile> Sparsifier::limits_by_rank(const Operands& operands, size_t model) const {
  std::vector<Tile> limits(ceil_div(operands.count(), kTileElements));
  // The job's own pass over these values reports any that is not finite.
  each_task_tile(operands, model,
                 [&](const Tile& tile, size_t done) { limits[done / kTileElements] = tile; });
  const auto at = [&](size_t i) -> float& { return limits[i / kTileElements][i % kTileElements]; };
  const double least = (*chance_ - spread_) * kRandomRange;
  const double step = 2 * spread_ * kRandomRange / static_cast<double>(row_ - 1);
  std::vector<uint64_t> entries(row_), scratch(row_);
  for (size_t start = 0; start < operands.count(); start += row_) {
    for (size_t i = 0; i < row_; ++i)
      entries[i] = uint64_t{std::bit_cast<uint32_t>(std::abs(at(start + i)))} << 32 | i;
    order_by_histograms(entries, scratch);
    for (uint32_t rank = 0; rank < row_; ++rank)
      at(start + static_cast<uint32_t>(entries[rank])) = static_cast<float>(least + rank * step);
  }
  return limits;
}

Sparsifier::Run::Run(const Sparsifier& sparsifier, const Operands& operands, size_t model,
                     uint64_t first)
    : sparsifier_(sparsifier), first_(first) {
  if (sparsifier.row_ > 1)
    limits_ = sparsifier.limits_by_rank(operands, model);
  else if (sparsifier.chance_)
    limits_.emplace_back().fill(static_cast<float>(*sparsifier.chance_ * kRandomRange));
}

void Sparsifier::Run::apply(Tile& tile, size_t done) {
  for (const auto& [cut, drop] : sparsifier_.cuts_)
    drop_beyond(tile, cut_in_tile(*cut, first_ + done), drop);
  if (!limits_.empty())
    drop_at_random(tile, sparsifier_.key_, first_ + done,
                   limits_[done / kTileElements % limits_.size()]);
}

}  // namespace graftfs
