#include "codec/strided.h"

#include <algorithm>
#include <cstring>
#include <type_traits>
#include <utility>

namespace graftfs {
namespace {

constexpr uint64_t kStridedTileSide = 32;

template <size_t Size>
using FixedCell = std::integral_constant<size_t, Size>;

// `cell` is a number or a FixedCell, which turns each memcpy into one move.
void copy_strided_plane(StridedAxis outer, StridedAxis inner, auto cell, const std::byte* in,
                        std::byte* out) {
  for (uint64_t top = 0; top < outer.extent; top += kStridedTileSide) {
    const uint64_t bottom = std::min(outer.extent, top + kStridedTileSide);
    for (uint64_t left = 0; left < inner.extent; left += kStridedTileSide) {
      const uint64_t right = std::min(inner.extent, left + kStridedTileSide);
      for (uint64_t i = top; i < bottom; ++i)
        for (uint64_t j = left; j < right; ++j)
          std::memcpy(out + i * outer.out_stride + j * inner.out_stride,
                      in + i * outer.in_stride + j * inner.in_stride, cell);
    }
  }
}

// The plane is made of the first two axes.
void copy_strided_planes(std::span<const StridedAxis> box, auto cell, const std::byte* in,
                         std::byte* out) {
  if (box.size() == 2) return copy_strided_plane(box[1], box[0], cell, in, out);
  const StridedAxis axis = box.back();
  for (uint64_t i = 0; i < axis.extent; ++i)
    copy_strided_planes(box.first(box.size() - 1), cell, in + i * axis.in_stride,
                        out + i * axis.out_stride);
}

}  // namespace

void copy_strided(std::vector<StridedAxis> box, uint64_t cell_bytes, ConstBytes in, Bytes out) {
  // Tiles span the axis that is closest in the output and the one that is closest in the input,
  // so that they use whole cache lines of both.
  std::erase_if(box, [](const StridedAxis& axis) { return axis.extent == 1; });
  std::ranges::sort(box, {}, &StridedAxis::out_stride);
  if (box.size() > 2) std::ranges::sort(box.begin() + 1, box.end(), {}, &StridedAxis::in_stride);
  if (box.size() < 2) box.resize(2, {1, 0, 0});
  if (box[0].extent < std::min(box[1].extent, kStridedTileSide / 4)) std::swap(box[0], box[1]);

  const auto copy = [&](auto cell) { copy_strided_planes(box, cell, in.data(), out.data()); };
  switch (cell_bytes) {
    case 1:
      return copy(FixedCell<1>{});
    case 2:
      return copy(FixedCell<2>{});
    case 4:
      return copy(FixedCell<4>{});
    case 8:
      return copy(FixedCell<8>{});
    default:
      return copy(cell_bytes);
  }
}

}  // namespace graftfs
