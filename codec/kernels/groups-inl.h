// What the quantizers with short groups share. They take a tile through three stages: the extremes
// of each group, then the scales, with a group in each lane, then the codes.

#if defined(GRAFTFS_KERNELS_GROUPS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAFTFS_KERNELS_GROUPS_INL_H
#undef GRAFTFS_KERNELS_GROUPS_INL_H
#else
#define GRAFTFS_KERNELS_GROUPS_INL_H
#endif

#include <algorithm>

#include "codec/kernels/codes-inl.h"
#include "codec/kernels/pairs-inl.h"
#include "codec/quantize.h"

HWY_BEFORE_NAMESPACE();
namespace graftfs::HWY_NAMESPACE {

// Every group is a multiple of this, and this of every target's kLanes.
inline constexpr size_t kSmallestGroup = 16;
inline constexpr size_t kTileGroups = kTileCodes / kSmallestGroup;

// Calls `visit(first, values)` for each vector of a group.
template <Dtype T, typename Visit>
HWY_INLINE void visit_group(const std::byte* group, size_t group_size, const Visit& visit) {
  size_t start = 0;
  do {
#pragma GCC unroll 4
    for (size_t lane = 0; lane < kSmallestGroup; lane += kLanes)
      visit(start + lane, load<T>(group + (start + lane) * kWidth<T>));
    start += kSmallestGroup;
  } while (start < group_size);
}

// Whether a group can be read as whole vectors of pairs.
template <Dtype T>
HWY_INLINE bool is_paired(size_t group_size) {
  return T == Dtype::BF16 && (kPairedLanes <= kSmallestGroup || kPairedLanes <= group_size);
}

// Calls `visit(first, pairs)` for each vector of such a group.
template <typename Visit>
HWY_INLINE void visit_pairs(const std::byte* group, size_t group_size, const Visit& visit) {
  size_t start = 0;
  do {
    visit(start, load_pairs(group + start * kWidth<Dtype::BF16>));
    start += kPairedLanes;
  } while (start < group_size);
}

// Stores `code_of(values)` for a group, a byte each.
template <Dtype T, typename CodeOf>
HWY_INLINE void encode_group(const std::byte* group, size_t group_size, std::byte* codes,
                             const CodeOf& code_of) {
  if (is_paired<T>(group_size)) {
    visit_pairs(group, group_size, [&](size_t i, Words pairs) GRAFTFS_INLINE {
      const Words even = code_of(even_of(pairs)), odd = code_of(odd_of(pairs));
      store_unsigned<uint16_t>((even & words(0xFF)) | hn::ShiftLeft<8>(odd), codes + i);
    });
  } else {
    visit_group<T>(group, group_size, [&](size_t i, Floats x) GRAFTFS_INLINE {
      store_unsigned<uint8_t>(code_of(x), codes + i);
    });
  }
}

// The first stage waits for memory and the last for arithmetic, so the last prefetches the next
// tile.
template <Dtype T>
HWY_INLINE void prefetch_next_tile(const std::byte* group, size_t group_size) {
  constexpr size_t kLineBytes = 64;
  for (size_t at = 0; at < group_size * kWidth<T>; at += kLineBytes)
    __builtin_prefetch(group + kTileCodes * kWidth<T> + at);
}

// The extreme of each group, in each lane apart. Reducing kLanes groups together takes a
// fraction of the shuffles of reducing each alone.
class GroupExtremes {
 public:
  HWY_INLINE void set(size_t group, Floats lanes) { store_aligned(lanes, lanes_ + group * kLanes); }

  // Repeats the first group up to a multiple of kLanes.
  HWY_INLINE void pad(size_t groups) {
    for (; groups % kLanes != 0; ++groups) set(groups, load_aligned(lanes_));
  }

  // One lane for each of the kLanes groups from `first`.
  template <size_t kGroups = kLanes, typename Pick>
  HWY_INLINE Floats reduce(size_t first, [[maybe_unused]] const Pick& pick) const {
#if HWY_TARGET == HWY_AVX2
    // Here a shuffle across the halves of a vector is slow, so only the last round has any.
    if constexpr (kGroups == 2 || kGroups == 4) {
      const Floats a = reduce<kGroups / 2>(first, pick);
      const Floats b = reduce<kGroups / 2>(first + 4 / kGroups, pick);
      return pick(hn::InterleaveLower(FloatTag(), a, b), hn::InterleaveUpper(FloatTag(), a, b));
    } else if constexpr (kGroups == 8) {
      const Floats low = reduce<4>(first, pick), high = reduce<4>(first + 4, pick);
      return pick(hn::ConcatLowerLower(FloatTag(), high, low),
                  hn::ConcatUpperUpper(FloatTag(), high, low));
    }
#elif HWY_TARGET != HWY_SCALAR
    if constexpr (kGroups > 1) {
      const Floats low = reduce<kGroups / 2>(first, pick);
      const Floats high = reduce<kGroups / 2>(first + kGroups / 2, pick);
      return pick(hn::ConcatEven(FloatTag(), high, low), hn::ConcatOdd(FloatTag(), high, low));
    }
#endif
    return load_aligned(lanes_ + first * kLanes);
  }

 private:
  HWY_ALIGN float lanes_[kTileGroups * kLanes];
};

struct PickLarger {
  HWY_INLINE Floats operator()(Floats a, Floats b) const { return hn::Max(a, b); }
};

struct PickSmaller {
  HWY_INLINE Floats operator()(Floats a, Floats b) const { return hn::Min(a, b); }
};

// Calls `encode(values, first_group, groups, codes)` for each tile, and packs the codes that it
// leaves, a byte each. Stops when it returns false.
template <Dtype T, typename Encode>
HWY_INLINE bool encode_tiles(const GroupRun& run, const Encode& encode) {
  const size_t group_bytes = run.group_size * kWidth<T>;
  const size_t packed_bytes = run.group_size * run.bits / 8;
  const size_t total = run.values.size() / group_bytes;
  const size_t tile_groups = kTileCodes / run.group_size;
  CodeTile tile;
  for (size_t first = 0; first < total; first += tile_groups) {
    const size_t groups = std::min(tile_groups, total - first);
    const Bytes packed = run.codes.subspan(first * packed_bytes, groups * packed_bytes);
    std::byte* codes = run.bits == 8 ? packed.data() : tile.bytes;
    if (!encode(run.values.data() + first * group_bytes, first, groups, codes)) return false;
    if (run.bits != 8) pack_codes(tile, run.bits, packed);
  }
  return true;
}

}  // namespace graftfs::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
