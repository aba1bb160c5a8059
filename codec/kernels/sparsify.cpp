#include <algorithm>

#include "codec/merge.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/kernels/sparsify.cpp"
#include <hwy/foreach_target.h>

#include "codec/kernels/tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graftfs::HWY_NAMESPACE {
namespace {

HWY_INLINE Ints ints(int32_t value) { return hn::Set(IntTag(), value); }

HWY_INLINE Ints magnitudes_at(const Tile& tile, size_t i) {
  return hn::BitCast(IntTag(), magnitude_of(load_aligned(&tile[i])));
}

HWY_INLINE void keep_where(hn::Mask<IntTag> is_kept, Tile& tile, size_t i) {
  store_aligned(hn::IfThenElseZero(hn::RebindMask(FloatTag(), is_kept), load_aligned(&tile[i])),
                &tile[i]);
}

void upper_digits_kernel(const Tile& tile, uint32_t* counts) {
  HWY_ALIGN int32_t digits[kTileElements];
  for (size_t i = 0; i < kTileElements; i += kLanes)
    hn::Store(hn::ShiftRight<16>(magnitudes_at(tile, i)), IntTag(), digits + i);
#pragma GCC unroll 8
  for (const int32_t digit : digits) ++counts[digit];
}

void lower_digits_kernel(const Tile& tile, uint32_t upper, uint32_t* counts) {
  HWY_ALIGN int32_t digits[kTileElements + kLanes];
  size_t found = 0;
  for (size_t i = 0; i < kTileElements; i += kLanes) {
    const Ints magnitudes = magnitudes_at(tile, i);
    const auto matches = hn::ShiftRight<16>(magnitudes) == ints(static_cast<int32_t>(upper));
    found += hn::CompressStore(magnitudes & ints(0xFFFF), matches, IntTag(), digits + found);
  }
  for (size_t i = 0; i < found; ++i) ++counts[digits[i]];
}

size_t count_magnitude_kernel(const Tile& tile, uint32_t magnitude) {
  Ints count = ints(0);
  for (size_t i = 0; i < kTileElements; i += kLanes)
    count = count - hn::VecFromMask(
                        IntTag(), magnitudes_at(tile, i) == ints(static_cast<int32_t>(magnitude)));
  return hn::GetLane(hn::SumOfLanes(IntTag(), count));
}

double sum_magnitudes_kernel(const Tile& tile) {
  return sum_by_columns(
      kTileElements, [&](size_t i) GRAFTFS_INLINE { return magnitude_of(load_aligned(&tile[i])); });
}

void drop_beyond_kernel(Tile& tile, TileCut cut, Drop which) {
  // The least magnitude that is above the cut, before its index and from there on.
  const auto equal = static_cast<int32_t>(cut.magnitude);
  const bool first_are_above = which == Drop::SmallerAndLast;
  const Ints early = ints(equal + (first_are_above ? 0 : 1));
  const Ints late = ints(equal + (first_are_above ? 1 : 0));
  const auto is_upper_kept = ints(which == Drop::LargerAndLast ? 0 : 1) == ints(1);
  Ints indices = hn::Iota(IntTag(), 0);
  for (size_t i = 0; i < kTileElements; i += kLanes, indices = indices + ints(kLanes)) {
    const Ints least = hn::IfThenElse(indices < ints(cut.index), early, late);
    keep_where(hn::Xor(magnitudes_at(tile, i) < least, is_upper_kept), tile, i);
  }
}

// Several vectors of blocks at once, since each round waits for the last.
constexpr size_t kBlocks = 32, kBlockVectors = kBlocks / kLanes;

struct Blocks {
  HWY_INLINE Blocks() {}  // GCC would compile an implicit one without the NEON target.

  Words left[kBlockVectors], right[kBlockVectors];
};

template <int... kRotations>
HWY_INLINE void mix(Blocks& blocks, uint32_t left_key, uint32_t right_key) {
#pragma GCC unroll 8
  for (size_t v = 0; v < kBlockVectors; ++v) {
    Words left = blocks.left[v], right = blocks.right[v];
    ((left = left + right, right = hn::RotateRight<32 - kRotations>(right) ^ left), ...);
    blocks.left[v] = left + words(left_key);
    blocks.right[v] = right + words(right_key);
  }
}

// Fills the draws of the 4 * kBlocks elements whose counters start at a multiple of kBlocks.
HWY_INLINE void draw(RandomKey key, uint64_t counter, int32_t* draws) {
  const uint32_t third = key[0] ^ key[1] ^ 0x1BD11BDA;
  Blocks blocks;
#pragma GCC unroll 8
  for (size_t v = 0; v < kBlockVectors; ++v) {
    blocks.left[v] =
        hn::Iota(WordTag(), 0) + words(static_cast<uint32_t>(counter + v * kLanes) + key[0]);
    blocks.right[v] = words(static_cast<uint32_t>(counter >> 32) + key[1]);
  }
  mix<13, 15, 26, 6>(blocks, key[1], third + 1);
  mix<17, 29, 16, 24>(blocks, third, key[0] + 2);
  mix<13, 15, 26, 6>(blocks, key[0], key[1] + 3);
  mix<17, 29, 16, 24>(blocks, key[1], third + 4);
  mix<13, 15, 26, 6>(blocks, third, key[0] + 5);
#pragma GCC unroll 8
  for (size_t v = 0; v < kBlockVectors; ++v) {
    int32_t* to = draws + v * kLanes / 16 * 64 + v * kLanes % 16;
    hn::Store(hn::BitCast(IntTag(), blocks.left[v] & words(0xFFFF)), IntTag(), to);
    hn::Store(hn::BitCast(IntTag(), hn::ShiftRight<16>(blocks.left[v])), IntTag(), to + 16);
    hn::Store(hn::BitCast(IntTag(), blocks.right[v] & words(0xFFFF)), IntTag(), to + 32);
    hn::Store(hn::BitCast(IntTag(), hn::ShiftRight<16>(blocks.right[v])), IntTag(), to + 48);
  }
}

void drop_at_random_kernel(Tile& tile, RandomKey key, uint64_t first, const Tile& limits) {
  constexpr size_t kRun = 4 * kBlocks;
  HWY_ALIGN int32_t draws[kTileElements + kRun];
  const size_t skipped = first % kRun;
  for (size_t i = 0; i < skipped + kTileElements; i += kRun)
    draw(key, (first - skipped + i) / 4, draws + i);
  for (size_t i = 0; i < kTileElements; i += kLanes) {
    const Floats drawn = hn::ConvertTo(FloatTag(), hn::LoadU(IntTag(), draws + skipped + i));
    keep_where(hn::RebindMask(IntTag(), drawn < load_aligned(&limits[i])), tile, i);
  }
}

}  // namespace
}  // namespace graftfs::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graftfs {

HWY_EXPORT(upper_digits_kernel);
HWY_EXPORT(lower_digits_kernel);
HWY_EXPORT(count_magnitude_kernel);
HWY_EXPORT(sum_magnitudes_kernel);
HWY_EXPORT(drop_beyond_kernel);
HWY_EXPORT(drop_at_random_kernel);

void count_upper_digits(const Tile& tile, std::span<uint32_t, 1U << 15> counts) {
  HWY_DYNAMIC_DISPATCH(upper_digits_kernel)(tile, counts.data());
}

void count_lower_digits(const Tile& tile, uint32_t upper, std::span<uint32_t, 1U << 16> counts) {
  HWY_DYNAMIC_DISPATCH(lower_digits_kernel)(tile, upper, counts.data());
}

size_t count_magnitude(const Tile& tile, uint32_t magnitude) {
  return HWY_DYNAMIC_DISPATCH(count_magnitude_kernel)(tile, magnitude);
}

double sum_magnitudes(const Tile& tile) {
  return HWY_DYNAMIC_DISPATCH(sum_magnitudes_kernel)(tile);
}

void drop_beyond(Tile& tile, TileCut cut, Drop which) {
  HWY_DYNAMIC_DISPATCH(drop_beyond_kernel)(tile, cut, which);
}

void drop_at_random(Tile& tile, RandomKey key, uint64_t first, const Tile& limits) {
  HWY_DYNAMIC_DISPATCH(drop_at_random_kernel)(tile, key, first, limits);
}

}  // namespace graftfs
#endif
