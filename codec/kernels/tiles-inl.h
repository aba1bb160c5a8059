// Sums over a tile in one order, however many lanes a vector has.

// Highway includes this file once for each target.
#if defined(GRAFTFS_KERNELS_TILES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAFTFS_KERNELS_TILES_INL_H
#undef GRAFTFS_KERNELS_TILES_INL_H
#else
#define GRAFTFS_KERNELS_TILES_INL_H
#endif

#include "codec/kernels/floats-inl.h"
#include "codec/merge.h"

HWY_BEFORE_NAMESPACE();
namespace graftfs::HWY_NAMESPACE {

inline constexpr size_t kColumns = 32;

// The sum of `term(i)` over the vectors of `count` elements, a multiple of kColumns. Element i goes
// into column i % kColumns in F32, and the columns are added up in F64.
template <typename Term>
HWY_INLINE double sum_by_columns(size_t count, const Term& term) {
  constexpr size_t kVectors = kColumns / kLanes;
  Floats sums[kVectors];
  // Unrolled, so that the sums stay in registers.
#pragma GCC unroll 8
  for (size_t v = 0; v < kVectors; ++v) sums[v] = floats(0);
  for (size_t first = 0; first < count; first += kColumns) {
#pragma GCC unroll 8
    for (size_t v = 0; v < kVectors; ++v) sums[v] = sums[v] + term(first + v * kLanes);
  }
  HWY_ALIGN float columns[kColumns];
#pragma GCC unroll 8
  for (size_t v = 0; v < kVectors; ++v) store_aligned(sums[v], columns + v * kLanes);
  double quarters[4] = {};
  for (size_t column = 0; column < kColumns; column += 4)
    for (size_t i = 0; i < 4; ++i) quarters[i] += columns[column + i];
  return (quarters[0] + quarters[1]) + (quarters[2] + quarters[3]);
}

}  // namespace graftfs::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
