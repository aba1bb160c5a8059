#include "codec/merge.h"

#include <bit>
#include <numeric>
#include <random>

#include "codec/angles.h"
#include "tests/codec/numbers.h"
#include "tests/codec/targets.h"

namespace graftfs {
namespace {

using numbers::Blob;
using numbers::Values;

// Few distinct values, so that magnitudes tie and signs cancel.
Values coarse_values(Dtype dtype, size_t count, unsigned seed) {
  std::mt19937 random(seed);
  Values values(count);
  for (float& value : values)
    value = numbers::rounded(dtype, static_cast<float>(random() % 41) * 0.037F - 0.74F);
  return values;
}

Tile tile_of(const Values& values) {
  Tile tile{};
  std::ranges::copy(values, tile.begin());
  return tile;
}

// A base and three models, of a length that leaves a tail.
struct FourModels {
  FourModels(Dtype of, size_t count) : dtype(of) {
    for (unsigned seed = 0; seed < 4; ++seed)
      buffers.emplace_back(
          numbers::stored(dtype, values.emplace_back(coarse_values(dtype, count, seed))));
    for (size_t i = 1; i < 4; ++i) models.emplace_back(buffers[i].bytes());
  }

  Operands operands(bool has_base, size_t count = 3) {
    return {dtype, has_base ? buffers[0].bytes() : Bytes(), std::span(models).first(count)};
  }
  float offset(bool has_base, size_t model, size_t i) const {
    return has_base ? values[model + 1][i] - values[0][i] : values[model + 1][i];
  }
  Blob expected(const auto& value_at) const {
    Values results(values[0].size());
    for (size_t i = 0; i < results.size(); ++i) results[i] = numbers::rounded(dtype, value_at(i));
    return numbers::stored(dtype, results);
  }

  Dtype dtype;
  std::vector<Values> values;
  std::vector<numbers::OddBuffer> buffers;
  std::vector<ConstBytes> models;
};

TEST(MergeKernels, InnerProductsAreRightAndTheSameOnEveryTarget) {
  for (const Dtype dtype : numbers::kPlainFloats) {
    FourModels four(dtype, 2 * kTileElements + 37);
    for (const bool has_base : {false, true}) {
      std::vector<double> first;
      on_every_target([&] {
        std::vector<double> sums(9);
        add_inner_products(four.operands(has_base), sums);
        if (first.empty()) first = sums;
        EXPECT_EQ(sums, first);
      });
      for (const auto& [left, right] : {std::pair{0, 0}, {0, 2}, {1, 2}, {2, 2}}) {
        double sum = 0;
        for (size_t i = 0; i < four.values[0].size(); ++i)
          sum += double{four.offset(has_base, left, i)} * four.offset(has_base, right, i);
        EXPECT_NEAR(first[left * 3 + right], sum, 1e-6 * first[0]);  // Columns add in F32.
      }
    }
  }
}

TEST(MergeKernels, OffsetsAreAddedInOrder) {
  const Values factors{0.3F, -1.7F, 0.9F};
  for (const Dtype dtype : numbers::kPlainFloats)
    for (const bool has_base : {false, true})
      for (size_t count = 1; count <= 3; ++count) {
        FourModels four(dtype, 301);
        const Blob expected = four.expected([&](size_t i) {
          float sum = -0.0F;
          for (size_t m = 0; m < count; ++m) sum += factors[m] * four.offset(has_base, m, i);
          return has_base ? sum + four.values[0][i] : sum;
        });
        on_every_target([&] {
          numbers::OddBuffer out(expected.size());
          EXPECT_TRUE(add_offsets(four.operands(has_base, count), std::span(factors).first(count),
                                  out.bytes()));
          EXPECT_TRUE(out.holds(expected));
          EXPECT_FALSE(
              add_offsets(four.operands(has_base, 1), Values{numbers::kInfinity}, out.bytes()));
        });
      }
}

TEST(MergeKernels, NearValuesAreSwapped) {
  for (const Dtype dtype : numbers::kPlainFloats) {
    FourModels four(dtype, 301);
    const Blob expected = four.expected([&](size_t i) {
      const float share = std::min(1.0F, 0.1F / std::max(1e-6F, std::abs(four.offset(true, 0, i))));
      return share * four.values[1][i] + (1 - share) * four.values[0][i];
    });
    on_every_target([&] {
      numbers::OddBuffer out(expected.size());
      EXPECT_TRUE(swap_near(four.operands(true, 1), 0.1F, out.bytes()));
      EXPECT_TRUE(out.holds(expected));
    });
  }
}

float task_result(const FourModels& four, size_t i, const Values& weights, TaskSum rule) {
  const auto round = [&](float value) { return numbers::rounded(four.dtype, value); };
  Values terms;
  for (size_t m = 0; m < 3; ++m)
    terms.push_back(
        round(round(round(four.offset(true, m, i)) * (m == 1 ? 1.3F : 1)) * round(weights[m])));
  const bool is_down = std::accumulate(terms.begin(), terms.end(), 0.0F) < 0;
  float sum = 0, divisor = 0;
  for (size_t m = 0; m < 3; ++m) {
    if (rule.elects_sign && (is_down ? terms[m] >= 0 : terms[m] <= 0)) continue;
    sum += terms[m];
    divisor += round(weights[m]);
  }
  sum = round(sum);
  if (rule.normalizes && divisor != 0) sum = round(sum / round(divisor));
  return four.values[0][i] + round(sum * rule.lambda);
}

TEST(MergeKernels, TaskVectorsAreElectedAndAdded) {
  const Values weights{0.5F, 0.7F, -0.5F};
  for (const Dtype dtype : numbers::kPlainFloats)
    for (const TaskSum rule : {TaskSum{true, true, 1}, {true, false, 0.9F}, {false, true, 2}}) {
      FourModels four(dtype, kTileElements - 5);
      const Blob expected =
          four.expected([&](size_t i) { return task_result(four, i, weights, rule); });
      on_every_target([&] {
        const ConstBytes base = four.buffers[0].bytes();
        std::vector<Tile> tiles(3);
        std::vector<TaskVector> vectors;
        for (size_t m = 0; m < 3; ++m) {
          EXPECT_TRUE(load_task_vector(dtype, base, four.models[m], tiles[m]));
          vectors.push_back({&tiles[m], m == 1 ? 1.3F : 1, weights[m]});
        }
        numbers::OddBuffer out(expected.size());
        EXPECT_TRUE(add_task_vectors(dtype, base, vectors, rule, out.bytes()));
        EXPECT_TRUE(out.holds(expected));
        vectors[0].rescale = vectors[0].weight = 1e30F;
        EXPECT_FALSE(add_task_vectors(dtype, base, vectors, rule, out.bytes()));
      });
    }
}

TEST(MergeKernels, MagnitudesAreCountedAndCut) {
  const Values values = coarse_values(Dtype::F32, kTileElements, 9);
  const float size = std::abs(values[3]);
  const auto magnitude = std::bit_cast<uint32_t>(size);
  std::vector<uint32_t> upper(1U << 15), lower(1U << 16);
  double sum = 0;
  for (const float value : values) {
    const auto bits = std::bit_cast<uint32_t>(std::abs(value));
    ++upper[bits / 65536];
    if (bits / 65536 == magnitude / 65536) ++lower[bits % 65536];
    sum += std::abs(value);
  }
  std::optional<double> first_sum;
  on_every_target([&] {
    const Tile tile = tile_of(values);
    std::vector<uint32_t> found_upper(upper.size()), found_lower(lower.size());
    count_upper_digits(tile, std::span(found_upper).first<1U << 15>());
    count_lower_digits(tile, magnitude >> 16, std::span(found_lower).first<1U << 16>());
    EXPECT_TRUE(found_upper == upper && found_lower == lower);
    EXPECT_EQ(count_magnitude(tile, magnitude), lower[magnitude % 65536]);
    if (!first_sum) first_sum = sum_magnitudes(tile);
    EXPECT_EQ(sum_magnitudes(tile), first_sum);
    for (const Drop drop : {Drop::SmallerAndFirst, Drop::SmallerAndLast, Drop::LargerAndLast}) {
      Tile cut = tile, expected = tile;
      drop_beyond(cut, {magnitude, 1001}, drop);
      for (size_t i = 0; i < kTileElements; ++i)
        if (std::abs(values[i]) == size
                ? (i < 1001) == (drop == Drop::SmallerAndFirst)
                : (std::abs(values[i]) > size) == (drop == Drop::LargerAndLast))
          expected[i] = 0;
      EXPECT_TRUE(cut == expected);
    }
  });
  EXPECT_NEAR(*first_sum, sum, 1e-6 * sum);
}

// Threefry-2x32-20, as Salmon, Moraes, Dror and Shaw define it.
uint64_t threefry(RandomKey key, uint64_t counter) {
  constexpr int kRotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
  const uint32_t keys[] = {key[0], key[1], key[0] ^ key[1] ^ 0x1BD11BDA};
  uint32_t low = counter + keys[0], high = (counter >> 32) + keys[1];
  for (unsigned round = 1; round <= 20; ++round) {
    low += high;
    high = std::rotl(high, kRotations[(round - 1) % 8]) ^ low;
    if (round % 4 != 0) continue;
    low += keys[round / 4 % 3];
    high += keys[(round / 4 + 1) % 3] + round / 4;
  }
  return uint64_t{high} << 32 | low;
}

TEST(MergeKernels, DrawsDependOnlyOnTheKeyAndTheIndex) {
  ASSERT_EQ(threefry({0, 0}, 0), 0x99BA4EFE6B200159);  // The published known answer.
  const RandomKey key{0xFFFFFFF0, 7};
  Tile limits;
  for (size_t i = 0; i < kTileElements; ++i) limits[i] = static_cast<float>(i * 32);
  for (const uint64_t first : {uint64_t{0}, uint64_t{127}, (uint64_t{1} << 34) - 1000}) {
    Tile expected;
    for (uint64_t i = first; i < first + kTileElements; ++i) {
      const uint16_t drawn = threefry(key, i / 64 * 16 + i % 16) >> (i % 64 / 16 * 16);
      expected[i - first] = static_cast<float>(drawn) < limits[i - first] ? 1 : 0;
    }
    on_every_target([&] {
      Tile tile = tile_of(Values(kTileElements, 1));
      drop_at_random(tile, key, first, limits);
      EXPECT_TRUE(tile == expected) << first;
    });
  }
}

TEST(Angles, AgreeWithTheLibrary) {
  for (int step = -1000; step <= 1000; ++step) {
    const double value = step / 1000.0;
    EXPECT_NEAR(arc_cosine(value), std::acos(value), 1e-14);
    EXPECT_NEAR(sine(20 * value), std::sin(20 * value), 1e-14);
    EXPECT_NEAR(cosine(20 * value), std::cos(20 * value), 1e-14);
  }
  EXPECT_EQ(arc_cosine(1.0000001), 0);
}

}  // namespace
}  // namespace graftfs
