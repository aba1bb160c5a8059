#pragma once

// SIMD kernels for merging models, with the same bits on every target. One that returns bool
// returns false when an input is NaN or infinite or a result overflows.

#include <array>

#include "base/bytes.h"
#include "codec/dtype.h"

namespace graftfs {

// The same elements of several models, all in one of BF16, F16 and F32. The offset of a model is
// its values less those of the base, or its values if `base` is empty.
struct Operands {
  Dtype dtype;
  ConstBytes base;
  std::span<const ConstBytes> models;

  size_t count() const { return models.front().size() / dtype_width(dtype); }
};

// Adds the inner product of the offsets i and j to sums[i * n + j], for each i <= j.
void add_inner_products(const Operands& operands, std::span<double> sums);
// out = T(base + factor 0 * offset 0 + ...), summed in F32.
[[nodiscard]] bool add_offsets(const Operands& operands, std::span<const float> factors, Bytes out);
// out = T(w * model + (1 - w) * base), where w is t / |model - base|, kept within 0 and 1.
[[nodiscard]] bool swap_near(const Operands& operands, float t, Bytes out);

// Task vectors are offsets rounded to the dtype. They are worked on as F32, a tile at a time. The
// *magnitude* of a value is its bits without the sign, which sort as the values do.
inline constexpr size_t kTileElements = 2048;

// A kernel covers the whole tile, whose unused end holds zeros.
struct alignas(64) Tile : std::array<float, kTileElements> {};

[[nodiscard]] bool load_task_vector(Dtype dtype, ConstBytes base, ConstBytes model, Tile& out);

// Counts each magnitude under its upper 15 bits.
void count_upper_digits(const Tile& tile, std::span<uint32_t, 1U << 15> counts);
// Counts each magnitude that has those upper bits under its lower 16.
void count_lower_digits(const Tile& tile, uint32_t upper, std::span<uint32_t, 1U << 16> counts);
size_t count_magnitude(const Tile& tile, uint32_t magnitude);
double sum_magnitudes(const Tile& tile);

// A place in an order of elements by magnitude. An element that equals `magnitude` is on its first
// side if its index in the tile is below `index`.
struct TileCut {
  uint32_t magnitude;
  int32_t index;
};

// Zeroes the values that are smaller, or larger, than the cut, and the equal ones on one side.
enum class Drop : uint8_t { SmallerAndFirst, SmallerAndLast, LargerAndLast };
void drop_beyond(Tile& tile, TileCut cut, Drop which);

// Element i of a stream draws 16 bits of Threefry-2x32-20: with g = i / 64 and r = i % 64, they are
// the quarter r / 16 of the block for the counter 16 * g + r % 16.
using RandomKey = std::array<uint32_t, 2>;
inline constexpr float kRandomRange = 65536;
// Zeroes each value whose draw is not below its limit. The tile starts at element `first`.
void drop_at_random(Tile& tile, RandomKey key, uint64_t first, const Tile& limits);

struct TaskVector {
  const Tile* values;
  float rescale, weight;
};

struct TaskSum {
  bool elects_sign;  // Only the vectors that have the sign of the weighted sum count.
  bool normalizes;   // The sum is divided by the weights that count.
  float lambda;
};

// out = base + lambda * sum. Each product, sum and quotient is rounded to the dtype.
[[nodiscard]] bool add_task_vectors(Dtype dtype, ConstBytes base,
                                    std::span<const TaskVector> vectors, TaskSum rule, Bytes out);

}  // namespace graftfs
