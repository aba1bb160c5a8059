// FP8 with a scale for each row or block, as llm-compressor computes it.

#include <algorithm>

#include "codec/quantize.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/kernels/fp8.cpp"
#include <hwy/foreach_target.h>

#include "codec/kernels/pairs-inl.h"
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
HWY_INLINE void divide_and_encode(const std::byte* values, size_t count, float divisor,
                                  std::byte* codes) {
  for_each_vector(count, [&](size_t i, size_t lanes) GRAFTFS_INLINE {
    const Floats x = load<T>(values + i * kWidth<T>, lanes);
    store_codes(Fp8Rule<T>::code(x / floats(divisor)), codes + i, lanes);
  });
}

// Gives the same codes for BF16 from 16-bit integers, and returns how many. It stops at a vector
// with a subnormal code, which about one weight in 10,000 has.
//
// The bits of a quotient are the difference of the operands' bits, less a correction that is
// proportional to the gap between their fractions, with one slope for each sign of that gap. No
// quotient of 8-bit significands is within 1/510 of a step from a tie, so slopes of 15 bits round
// them all correctly.
HWY_INLINE size_t subtract_and_encode(const std::byte* values, size_t count, float divisor,
                                      std::byte* codes) {
  const hn::ScalableTag<int16_t> tag;
  const hn::Rebind<int8_t, decltype(tag)> byte_tag;
  const auto all = [tag](int n) GRAFTFS_INLINE { return hn::Set(tag, static_cast<int16_t>(n)); };
  constexpr int kBinade = 128, kBelowHalf = 7;
  const int bits = std::bit_cast<int>(divisor) >> 16, fraction = bits % kBinade;
  const int slope = (65536 * fraction / (kBinade + fraction) + 1) / 2;
  const int slope_below = -(65536 * (kBinade - fraction) / (kBinade + fraction) + 1) / 2;

  size_t i = 0;
  for (; i + hn::Lanes(tag) <= count; i += hn::Lanes(tag)) {
    const auto x = hn::LoadU(tag, reinterpret_cast<const int16_t*>(values) + i);
    const auto size = x & all(0x7FFF);
    const auto gap = (x & all(kBinade - 1)) - all(fraction);
    const auto correction =
        hn::Max(hn::MulFixedPoint15(gap, all(slope)), hn::MulFixedPoint15(gap, all(slope_below)));
    // With E4M3's bias of 7, this is the code in sixteenths, and just under half a code more.
    const auto fine = size - all(bits - 7 * kBinade - kBelowHalf) - correction;
    // The four binades under the first normal one are moved to the least integers.
    const auto moved = fine + all(INT16_MIN + 3 * kBinade - kBelowHalf);
    if (HWY_UNLIKELY(!hn::AllFalse(tag, moved < all(INT16_MIN + 4 * kBinade)))) break;
    const auto nearest = hn::ShiftRight<4>(fine + (hn::ShiftRight<4>(fine) & all(1)));
    const auto code = hn::Max(nearest, all(0)) | hn::ShiftRight<8>(x ^ size);
    hn::StoreU(hn::DemoteTo(byte_tag, code), byte_tag, reinterpret_cast<int8_t*>(codes) + i);
  }
  return i;
}

template <Dtype T>
HWY_INLINE void encode_run(const std::byte* values, size_t count, float divisor, std::byte* codes) {
  // Under a smaller divisor, subnormal values would matter and quotients could pass 448.
  if (T != Dtype::BF16 || divisor < 0x1p-100F)
    return divide_and_encode<T>(values, count, divisor, codes);
  // A row with a far outlier has many subnormal codes, and stopping at each would be slower.
  constexpr size_t kDivided = 64;
  for (size_t i = 0; i < count; i += kDivided) {
    i += subtract_and_encode(values + i * kWidth<T>, count - i, divisor, codes + i);
    divide_and_encode<T>(values + i * kWidth<T>, std::min(kDivided, count - i), divisor, codes + i);
  }
}

template <Dtype T>
bool quantize_stripe(const Stripe stripe) {
  Peak peaks[kStripeBlocks];
  visit_runs(stripe, [&](size_t block, size_t first, size_t count) GRAFTFS_INLINE {
    Peak peak = peaks[block];
    add_to_peak<T>(stripe.values + first * kWidth<T>, count, peak);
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
    encode_run<T>(stripe.values + first * kWidth<T>, count, divisors[block], stripe.codes + first);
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
