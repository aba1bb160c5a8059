// FP8 with a scale for each row or block, as llm-compressor computes it.

#include <algorithm>

#include "codec/quantize.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/kernels/fp8.cpp"
#include <hwy/foreach_target.h>

#include "codec/kernels/rules-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graftfs::HWY_NAMESPACE {
namespace {

// Blocks that lie side by side are read together, row by row: a block alone is a column of short
// runs, which the cache and its prefetcher serve badly.
constexpr size_t kStripeBlocks = 32;

struct Stripe {
  const std::byte* values;
  std::byte* codes;
  std::byte* scales;
  size_t rows, columns;
  size_t block_columns;
  size_t stride;  // Elements from one row to the next.
};

// Calls `visit(block, first, count)` for each run of elements that lies in one row and one block.
template <typename Visit>
HWY_INLINE void visit_runs(const Stripe& stripe, const Visit& visit) {
  for (size_t row = 0; row < stripe.rows; ++row) {
    for (size_t block = 0, column = 0; column < stripe.columns;
         ++block, column += stripe.block_columns) {
      visit(block, row * stripe.stride + column,
            std::min(stripe.block_columns, stripe.columns - column));
    }
  }
}

template <Dtype T>
bool quantize_stripe(const Stripe stripe) {
  Peak peaks[kStripeBlocks];
  visit_runs(stripe, [&](size_t block, size_t first, size_t count) GRAFTFS_INLINE {
    Peak peak = peaks[block];
    for_each_vector(count, [&](size_t i, size_t lanes) GRAFTFS_INLINE {
      peak.add(load<T>(stripe.values + (first + i) * kWidth<T>, lanes));
    });
    peaks[block] = peak;
  });

  float divisors[kStripeBlocks];
  for (size_t block = 0; block * stripe.block_columns < stripe.columns; ++block) {
    if (!peaks[block].template fits<T>()) return false;
    const Floats divisor = Fp8Rule<T>::scales(floats(peaks[block].value())).divisor;
    store<T>(divisor, stripe.scales + block * kWidth<T>, 1);
    divisors[block] = hn::GetLane(divisor);
  }

  visit_runs(stripe, [&](size_t block, size_t first, size_t count) GRAFTFS_INLINE {
    const Floats divisor = floats(divisors[block]);
    for_each_vector(count, [&](size_t i, size_t lanes) GRAFTFS_INLINE {
      const Floats x = load<T>(stripe.values + (first + i) * kWidth<T>, lanes);
      store_codes(Fp8Rule<T>::code(x / divisor), stripe.codes + first + i, lanes);
    });
  });
  return true;
}

bool fp8_kernel(const BlockRun& run) {
  return with_plain_float(run.dtype, [&]<Dtype T>(DtypeTag<T>) HWY_ATTR {
    const size_t rows = run.values.size() / kWidth<T> / run.columns;
    const size_t stripe_columns = kStripeBlocks * run.block_columns;
    std::byte* scales = run.scales.data();
    for (size_t row = 0; row < rows; row += run.block_rows) {
      for (size_t column = 0; column < run.columns; column += stripe_columns) {
        const size_t first = row * run.columns + column;
        const Stripe stripe{.values = &run.values[first * kWidth<T>],
                            .codes = &run.codes[first],
                            .scales = scales,
                            .rows = std::min(run.block_rows, rows - row),
                            .columns = std::min(stripe_columns, run.columns - column),
                            .block_columns = run.block_columns,
                            .stride = run.columns};
        if (!quantize_stripe<T>(stripe)) return false;
        scales += ceil_div(stripe.columns, run.block_columns) * kWidth<T>;
      }
    }
    return true;
  });
}

}  // namespace
}  // namespace graftfs::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graftfs {

HWY_EXPORT(fp8_kernel);

bool quantize_fp8(const BlockRun& run) { return HWY_DYNAMIC_DISPATCH(fp8_kernel)(run); }

}  // namespace graftfs
#endif
