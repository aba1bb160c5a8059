#include "codec/lora.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "base/error.h"
#include "tests/codec/numbers.h"
#include "tests/codec/targets.h"

namespace graftfs::numbers {
namespace {

struct MergeCase {
  MergeCase(Dtype type, size_t row_count, size_t column_count, size_t rank_count)
      : dtype(type), rows(row_count), columns(column_count), rank(rank_count), stride(columns + 3) {
    std::mt19937 random(7);
    std::normal_distribution<float> normal(0, 0.3F);
    weight.resize((rows - 1) * stride + columns);
    left.resize(rank * rows);
    right.resize(rank * columns);
    for (Values* values : {&weight, &left, &right})
      for (float& value : *values) value = normal(random);
    for (float& value : weight) value = rounded(dtype, value);
  }

  // Elements between the rows keep the weight's values.
  Values by_definition(Dtype out_dtype, bool round_delta) const {
    Values merged = weight;
    for (size_t i = 0; i < rows; ++i) {
      for (size_t j = 0; j < columns; ++j) {
        float sum = 0;
        for (size_t k = 0; k < rank; ++k)
          sum = std::fma(left[k * rows + i], right[k * columns + j], sum);
        const float delta = round_delta ? rounded(dtype, sum * scale) : sum * scale;
        merged[i * stride + j] = rounded(out_dtype, weight[i * stride + j] + delta);
      }
    }
    return merged;
  }

  bool run(Dtype out_dtype, bool round_delta, Bytes out) const {
    OddBuffer in(stored(dtype, weight));
    const PackedFactor factor(right, rank);
    return add_low_rank({left, factor, scale, round_delta}, dtype, in.bytes(), out_dtype, out,
                        stride);
  }

  void expect_definition(Dtype out_dtype, bool round_delta) const {
    const Blob expected = stored(out_dtype, by_definition(out_dtype, round_delta));
    on_every_target([&] {
      OddBuffer out(stored(out_dtype, weight));
      EXPECT_TRUE(run(out_dtype, round_delta, out.bytes()));
      EXPECT_TRUE(out.holds(expected)) << dtype_name(dtype) << " to " << dtype_name(out_dtype)
                                       << ", " << rows << " x " << columns << ", rank " << rank;
    });
  }

  void expect_refusal() const {
    on_every_target([&] {
      Blob out(weight.size() * dtype_width(dtype));
      for (const bool round_delta : {false, true})
        EXPECT_FALSE(run(dtype, round_delta, out)) << dtype_name(dtype);
    });
  }

  Dtype dtype;
  size_t rows, columns, rank, stride;
  float scale = 1.7F;
  Values weight, left, right;
};

TEST(AddLowRank, EqualsItsDefinitionOnEveryTarget) {
  const std::vector<Shape> sizes = {{1, 1, 1}, {4, 32, 16}, {3, 31, 7}, {9, 291, 16}, {5, 70, 65}};
  for (const Dtype dtype : kPlainFloats) {
    for (const Shape& size : sizes) {
      const MergeCase merge(dtype, size[0], size[1], size[2]);
      merge.expect_definition(dtype, false);
      merge.expect_definition(dtype, true);
      merge.expect_definition(Dtype::F32, false);
    }
  }
}

TEST(AddLowRank, RoundsEachProductAndSumOnce) {
  MergeCase merge(Dtype::F32, 1, 1, 2);
  merge.weight = {0};
  merge.scale = 1;
  // Rounding the second product alone would lose the 2^-24 that is all the sum has left.
  merge.left = {-1, 1 + 0x1p-12F};
  merge.right = {1 + 0x1p-11F, 1 + 0x1p-12F};
  ASSERT_EQ(merge.by_definition(Dtype::F32, false), Values{0x1p-24F});
  merge.expect_definition(Dtype::F32, false);
}

TEST(AddLowRank, ReportsNanAndInfinityInAnyInput) {
  for (const Dtype dtype : kPlainFloats) {
    for (const float bad : {kNan, -kInfinity}) {
      for (const auto input : {&MergeCase::weight, &MergeCase::left, &MergeCase::right}) {
        MergeCase merge(dtype, 5, 37, 3);
        (merge.*input).back() = bad;
        merge.expect_refusal();
      }
    }
  }
}

TEST(AddLowRank, ReportsOverflow) {
  for (const Dtype dtype : kPlainFloats) {
    MergeCase merge(dtype, 1, 1, 1);
    const auto largest = static_cast<float>(format_of(dtype).largest);
    merge.weight = {largest};
    merge.left = {largest};
    merge.right = {0.01F};
    merge.expect_refusal();
  }
}

TEST(AddLowRank, RefusesAShortOutput) {
  const MergeCase merge(Dtype::BF16, 2, 8, 1);
  Blob out(merge.weight.size() * 2 - 1);
  EXPECT_THROW(merge.run(Dtype::BF16, false, out), Error);
}

TEST(SumOfSquares, CountsEveryValueWithoutOverflow) {
  Values values(19);
  for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i + 1) * 0x1p100F;
  EXPECT_EQ(sum_of_squares(values), 2470 * 0x1p200);
}

}  // namespace
}  // namespace graftfs::numbers
