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

// Sixteen bytes, which every CPU of ours can shuffle without a dispatch.
using HalfCells = uint16_t __attribute__((vector_size(16)));
using WordCells = uint32_t __attribute__((vector_size(16)));

// Interleaving the upper rows of a square with its lower rows, once for each bit of its side,
// transposes it.
template <typename Row, size_t... kLane>
void transpose_square(const std::byte* in, uint64_t in_stride, std::byte* out, uint64_t out_stride,
                      std::index_sequence<kLane...>) {
  constexpr size_t kSide = sizeof...(kLane);
  Row rows[kSide];
  (std::memcpy(&rows[kLane], in + kLane * in_stride, sizeof(Row)), ...);
  const auto interleaved = [&]<size_t kRow>(FixedCell<kRow>) {
    return __builtin_shufflevector(rows[kRow / 2], rows[(kRow + kSide) / 2],
                                   (kRow % 2 * kSide / 2 + kLane / 2 + kLane % 2 * kSide)...);
  };
#pragma GCC unroll 3
  for (size_t bit = 1; bit < kSide; bit *= 2) {
    const Row next[] = {interleaved(FixedCell<kLane>{})...};
    ((rows[kLane] = next[kLane]), ...);
  }
  (std::memcpy(out + kLane * out_stride, &rows[kLane], sizeof(Row)), ...);
}

// For a plane whose cells are adjacent along `outer` in the input, and `inner` in the output.
template <typename Row, size_t kCell>
void transpose_plane(StridedAxis outer, StridedAxis inner, const std::byte* in, std::byte* out) {
  constexpr size_t kSide = sizeof(Row) / kCell;
  const uint64_t height = outer.extent / kSide * kSide, width = inner.extent / kSide * kSide;
  for (uint64_t left = 0; left < width; left += 2 * kStridedTileSide)
    for (uint64_t i = 0; i < height; i += kSide)
      for (uint64_t j = left; j < std::min(width, left + 2 * kStridedTileSide); j += kSide)
        transpose_square<Row>(in + i * kCell + j * inner.in_stride, inner.in_stride,
                              out + i * outer.out_stride + j * kCell, outer.out_stride,
                              std::make_index_sequence<kSide>());
  const auto copy_edge = [&](uint64_t top, uint64_t bottom, uint64_t left) {
    if (top == bottom || left == inner.extent) return;
    copy_strided_plane({bottom - top, kCell, outer.out_stride},
                       {inner.extent - left, inner.in_stride, kCell}, FixedCell<kCell>{},
                       in + top * kCell + left * inner.in_stride,
                       out + top * outer.out_stride + left * kCell);
  };
  copy_edge(0, height, width);
  copy_edge(height, outer.extent, 0);
}

// The plane is made of the first two axes.
void copy_strided_planes(std::span<const StridedAxis> box, auto cell, const std::byte* in,
                         std::byte* out) {
  if (box.size() == 2) {
    const bool transposes = box[1].in_stride == cell && box[0].out_stride == cell;
    if (transposes && cell == 2) return transpose_plane<HalfCells, 2>(box[1], box[0], in, out);
    if (transposes && cell == 4) return transpose_plane<WordCells, 4>(box[1], box[0], in, out);
    return copy_strided_plane(box[1], box[0], cell, in, out);
  }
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
