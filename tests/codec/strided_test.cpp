#include "codec/strided.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

namespace graftfs {
namespace {

// Rows have gaps on both sides of the copy, and those of the output must stay as they are.
void expect_transpose(uint64_t cell, uint64_t rows, uint64_t columns) {
  const uint64_t in_stride = columns * cell + 3, out_stride = rows * cell + 5;
  std::vector<std::byte> in(rows * in_stride), out(columns * out_stride), expected = out;
  std::mt19937 random(1);
  std::ranges::generate(in, [&] { return static_cast<std::byte>(random()); });
  for (uint64_t row = 0; row < rows; ++row)
    for (uint64_t column = 0; column < columns; ++column)
      std::copy_n(&in[row * in_stride + column * cell], cell,
                  &expected[column * out_stride + row * cell]);
  copy_strided({{rows, in_stride, cell}, {columns, cell, out_stride}}, cell, in, out);
  EXPECT_TRUE(out == expected) << rows << " by " << columns << " cells of " << cell;
}

TEST(CopyStrided, TransposesWithEveryKindOfEdge) {
  for (const uint64_t cell : {1, 2, 3, 4, 8})
    for (const uint64_t rows : {1, 3, 8, 13, 64, 139})
      for (const uint64_t columns : {1, 4, 7, 16, 77}) expect_transpose(cell, rows, columns);
}

}  // namespace
}  // namespace graftfs
