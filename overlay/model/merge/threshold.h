#pragma once

// Finds the element of a given rank in a task vector, with histograms and no sort.

#include "overlay/model/merge/operands.h"

namespace graftfs {

// Among equal magnitudes, the element that is stored first comes first in either order.
enum class Order : uint8_t { Largest, Smallest };

// Finds the cut after the first `count` elements of a task vector. `count` is from 1 to its size.
ReductionPtr cut_after(uint64_t count, Order order, const TensorOperands& vector,
                       ReductionPool& pool);

// Translates a result of cut_after() for the tile that starts at element `first`.
TileCut cut_in_tile(const Reduction& cut, uint64_t first);

// Calls `visit(tile, done)` for each tile of the task vector of one model, where `done` elements
// came before it. False if a value is not finite.
bool each_task_tile(const Operands& operands, size_t model, const auto& visit) {
  const size_t width = dtype_width(operands.dtype);
  Tile tile;
  for (size_t done = 0; done < operands.count(); done += kTileElements) {
    const size_t bytes = std::min(kTileElements, operands.count() - done) * width;
    if (!load_task_vector(operands.dtype, operands.base.subspan(done * width, bytes),
                          operands.models[model].subspan(done * width, bytes), tile))
      return false;
    visit(tile, done);
  }
  return true;
}

}  // namespace graftfs
