#include "overlay/model/merge/threshold.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

namespace graftfs {
namespace {

// Holds the known digits of the magnitude at some rank, and how many elements lie above it or equal
// it. For a magnitude of 0, `equal` also counts the zeros that pad a tile.
struct Rank {
  uint64_t magnitude, above, equal;
};

struct Cut {
  uint64_t magnitude, index;
};

// Reductions hold floats, which here only carry the bytes.
template <typename Value>
std::vector<float> packed(const Value& value) {
  const auto floats = std::bit_cast<std::array<float, sizeof value / sizeof(float)>>(value);
  return {floats.begin(), floats.end()};
}

template <typename Value>
Value unpacked(const Reduction& reduction) {
  Value value;
  std::memcpy(&value, reduction.value().data(), sizeof value);
  return value;
}

// Finds the upper digit of the `rank`-th largest magnitude or, once that is known, both digits.
class RankDigit final : public OperandReduction {
 public:
  RankDigit(uint64_t rank, const TensorOperands& vector, const std::vector<ReductionPtr>& upper)
      : OperandReduction(fmt::format("rank digit 1 {}", rank), vector, sizeof(Rank), upper),
        rank_(rank) {}

  std::vector<float> conclude(const Totals& counts) const override {
    Rank found = earlier().empty() ? Rank{} : unpacked<Rank>(*earlier()[0]);
    size_t digit = counts.size() - 1;
    for (; digit > 0 && found.above + static_cast<uint64_t>(counts[digit]) < rank_; --digit)
      found.above += static_cast<uint64_t>(counts[digit]);
    found.magnitude |= earlier().empty() ? digit << 16 : digit;
    found.equal = static_cast<uint64_t>(counts[digit]);
    return packed(found);
  }

 private:
  // A part has so few elements that floats count them exactly.
  Summary summarize_range(const Data& /*input*/, ByteRange range) const override {
    const bool is_upper = earlier().empty();
    const uint32_t upper = is_upper ? 0 : unpacked<Rank>(*earlier()[0]).magnitude >> 16;
    std::vector<uint32_t> counts(is_upper ? 1U << 15 : 1U << 16);
    each_strip(range, [&](const Operands& operands, uint64_t /*first*/) {
      return each_task_tile(operands, 0, [&](const Tile& tile, size_t /*done*/) {
        is_upper ? count_upper_digits(tile, std::span(counts).first<1U << 15>())
                 : count_lower_digits(tile, upper, std::span(counts).first<1U << 16>());
      });
    });
    while (counts.size() > 1 && counts.back() == 0) counts.pop_back();
    return {counts.begin(), counts.end()};
  }

  uint64_t rank_;
};

// Finds where the cut falls among the elements that share its magnitude. BF16 has so few values
// that these may be a tenth of the tensor.
class TieBreak final : public OperandReduction {
 public:
  TieBreak(uint64_t count, Order order, const TensorOperands& vector, const ReductionPtr& rank)
      : OperandReduction(fmt::format("tie break 1 {} {}", count, static_cast<int>(order)), vector,
                         sizeof(Cut), {rank}),
        count_(count),
        order_(order) {}

  // The totals are the strips that lie before the cut, the ties in them, and whether it is found.
  void combine(Totals& totals, const Summary& ties_by_strip) const override {
    totals.resize(3);
    const auto wanted = static_cast<double>(ties_before_cut());
    for (const float ties : ties_by_strip) {
      if (totals[1] + ties >= wanted) totals[2] = 1;
      if (totals[2] != 0) return;
      totals[0] += 1;
      totals[1] += ties;
    }
  }

  std::vector<float> conclude(const Totals& totals) const override {
    Cut cut{rank().magnitude, tensors().count()};
    if (!splits_ties()) return packed(cut);
    uint64_t left = ties_before_cut() - static_cast<uint64_t>(totals[1]);
    const uint64_t first = static_cast<uint64_t>(totals[0]) * kStripElements;
    const uint64_t width = dtype_width(tensors().dtype);
    const ByteRange strip{first * width, std::min(kStripElements, cut.index - first) * width};
    each_strip(strip, [&](const Operands& operands, uint64_t /*first*/) {
      return each_task_tile(operands, 0, [&](const Tile& tile, size_t done) {
        for (size_t i = 0; i < tile.size() && left > 0; ++i)
          if (std::bit_cast<uint32_t>(std::abs(tile[i])) == cut.magnitude && --left == 0)
            cut.index = first + done + i + 1;
      });
    });
    return packed(cut);
  }

 private:
  Rank rank() const { return unpacked<Rank>(*earlier()[0]); }

  uint64_t ties_before_cut() const {
    const Rank found = rank();
    return count_ -
           (order_ == Order::Largest ? found.above : tensors().count() - found.above - found.equal);
  }

  // Zeros are the same whether they are kept or not.
  bool splits_ties() const { return rank().magnitude != 0 && ties_before_cut() < rank().equal; }

  Summary summarize_range(const Data& /*input*/, ByteRange range) const override {
    Summary ties_by_strip;
    if (!splits_ties()) return ties_by_strip;
    const uint32_t magnitude = rank().magnitude;
    each_strip(range, [&](const Operands& operands, uint64_t /*first*/) {
      float& ties = ties_by_strip.emplace_back();
      return each_task_tile(operands, 0, [&](const Tile& tile, size_t /*done*/) {
        ties += static_cast<float>(count_magnitude(tile, magnitude));
      });
    });
    return ties_by_strip;
  }

  uint64_t count_;
  Order order_;
};

}  // namespace

ReductionPtr cut_after(uint64_t count, Order order, const TensorOperands& vector,
                       ReductionPool& pool) {
  const uint64_t from_top = order == Order::Largest ? count : vector.count() - count + 1;
  ReductionPtr rank = pool.make<RankDigit>(from_top, vector, std::vector<ReductionPtr>());
  // The lower digit of a BF16 is zero.
  if (vector.dtype != Dtype::BF16) rank = pool.make<RankDigit>(from_top, vector, std::vector{rank});
  return pool.make<TieBreak>(count, order, vector, rank);
}

TileCut cut_in_tile(const Reduction& cut, uint64_t first) {
  const auto [magnitude, index] = unpacked<Cut>(cut);
  return {static_cast<uint32_t>(magnitude),
          static_cast<int32_t>(std::clamp(index, first, first + kTileElements) - first)};
}

}  // namespace graftfs
